// Client's calls on caches and on batches of sequences.
#include "winnow/client.h"

#include <map>

#include "convert.h"
#include "visit.h"
#include "winnow/random.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

absl::Status CheckLengths(std::span<const Cut> cuts, const char* use) {
  if (std::ranges::all_of(cuts, [](const Cut& cut) { return cut.length.has_value(); }))
    return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("length is missing, and ", use, " needs one"));
}

}  // namespace

Client::Client(std::shared_ptr<client::Core> core)
    : fleet_(std::make_shared<client::Fleet>(std::move(core))) {}

absl::StatusOr<Client> Client::Connect(const std::string& address, ClientOptions options) {
  return ConnectAll({address}, std::move(options));
}

absl::StatusOr<Client> Client::ConnectAll(const std::vector<std::string>& addresses,
                                          ClientOptions options) {
  WINNOW_ASSIGN_OR_RETURN(auto fleet, client::Fleet::Create(addresses, std::move(options)));
  Client client(std::move(fleet));
  WINNOW_RETURN_IF_ERROR(client.Status().status());
  return client;
}

absl::StatusOr<Cache> Client::DeclareCache(const std::string& name, const CacheSpec& spec) const {
  v1::SessionRequest call;
  call.mutable_create_cache()->set_name(name);
  client::Encode(spec, *call.mutable_create_cache()->mutable_spec());
  WINNOW_ASSIGN_OR_RETURN(const auto answers, fleet_->AskAny(call, client::Effort::kQuick));
  return Cache(fleet_, client::Decode(answers.front().reply->create_cache().cache()));
}

absl::StatusOr<Cache> Client::OpenCache(const std::string& name) const {
  v1::SessionRequest call;
  call.mutable_describe_cache()->set_name(name);
  WINNOW_ASSIGN_OR_RETURN(const auto answers, fleet_->AskAny(call));
  return Cache(fleet_, client::Decode(answers.front().reply->describe_cache().cache()));
}

absl::StatusOr<std::vector<CacheInfo>> Client::ListCaches() const {
  v1::SessionRequest call;
  call.mutable_list_caches();
  WINNOW_ASSIGN_OR_RETURN(const auto answers, fleet_->AskAny(call));
  std::map<std::string, CacheInfo> named;
  for (const client::Answer& answer : answers) {
    for (const v1::Cache& cache : answer.reply->list_caches().caches()) {
      const auto [known, is_new] = named.emplace(cache.name(), client::Decode(cache));
      if (!is_new) known->second.sequences += cache.sequences();
    }
  }
  std::vector<CacheInfo> caches;
  caches.reserve(named.size());
  for (auto& [name, cache] : named) caches.push_back(std::move(cache));
  return caches;
}

absl::Status Client::DeleteCache(const std::string& name, bool force) const {
  v1::SessionRequest call;
  call.mutable_delete_cache()->set_name(name);
  call.mutable_delete_cache()->set_force(force);
  return fleet_->AskEach(call).status();
}

absl::StatusOr<std::vector<Sequence>> Client::Fork(std::span<const Cut> cuts) const {
  const client::Visit visit(*fleet_, cuts);
  const std::string key = RandomHex(client::kKeyDigits);
  std::map<int, Sequence> made;
  absl::Status status = visit.CallEach(
      [&](int i, v1::SessionRequest& call) {
        call.mutable_fork_sequences()->set_idempotency_key(key);
        auto& item = *call.mutable_fork_sequences()->add_items();
        item.set_sequence(visit.handle(i));
        if (cuts[i].length) item.set_length(*cuts[i].length);
      },
      [&](const client::Share& share, const v1::SessionResponse& reply) {
        for (int i = 0; const v1::Sequence& fork : reply.fork_sequences().sequences()) {
          made.emplace(share.items[i++], Sequence(share.core, share.core->tracker.Track(fork)));
        }
      });
  std::vector<Sequence> forks;
  forks.reserve(made.size());
  for (auto& [item, fork] : made) forks.push_back(std::move(fork));
  if (status.ok()) return forks;
  Release(forks).IgnoreError();
  status.ErasePayload(kLandedPayload);
  return status;
}

absl::Status Client::Truncate(std::span<const Cut> cuts) const {
  WINNOW_RETURN_IF_ERROR(CheckLengths(cuts, "truncation"));
  const client::Visit visit(*fleet_, cuts);
  return visit.CallEach(
      [&](int i, v1::SessionRequest& call) {
        auto& item = *call.mutable_truncate_sequences()->add_items();
        item.set_sequence(visit.handle(i));
        item.set_length(*cuts[i].length);
        item.set_serial(visit[i].tracked->NextSerial());
      },
      [&](const client::Share& share, const v1::SessionResponse& reply) {
        for (int i = 0; const v1::Sequence& state : reply.truncate_sequences().sequences()) {
          client::Tracked& tracked = *visit[share.items[i++]].tracked;
          tracked.Update(state);
          tracked.ForgetFlights();
        }
      });
}

absl::Status Client::Reserve(std::span<const Cut> cuts) const {
  WINNOW_RETURN_IF_ERROR(CheckLengths(cuts, "a reservation"));
  const client::Visit visit(*fleet_, cuts);
  return visit.CallEach([&](int i, v1::SessionRequest& call) {
    auto& item = *call.mutable_reserve_sequences()->add_items();
    item.set_sequence(visit.handle(i));
    item.set_length(*cuts[i].length);
  });
}

absl::Status Client::Release(std::span<const Sequence> sequences) const {
  const client::Visit visit(*fleet_, sequences);
  return visit.CallEach([&](int i, v1::SessionRequest& call) {
    call.mutable_release_sequences()->add_sequences(visit.handle(i));
    // Even if the call fails, the lease will now end.
    visit[i].core->tracker.Forget(visit.handle(i));
  });
}

Operators Client::ops() const { return {fleet_->home(), /*keep=*/false}; }

void Client::Close() const { fleet_->Close(); }

}  // namespace winnow
