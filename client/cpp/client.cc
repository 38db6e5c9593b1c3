// Client's calls on caches and on batches of sequences.
#include "winnow/client.h"

#include <map>

#include "sequences/batch.h"
#include "transport/convert.h"
#include "winnow/random.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

using client::Batch;
using client::RemoteSequence;

absl::Status CheckLengths(std::span<const Cut> cuts, const char* use) {
  if (std::ranges::all_of(cuts, [](const Cut& cut) { return cut.length.has_value(); }))
    return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("length is missing, and ", use, " needs one"));
}

}  // namespace

Client::Client(std::shared_ptr<client::Server> server)
    : fleet_(std::make_shared<client::Fleet>(std::move(server))) {}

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
  return Cache(fleet_, answers.front().reply->create_cache().cache());
}

absl::StatusOr<Cache> Client::OpenCache(const std::string& name) const {
  v1::SessionRequest call;
  call.mutable_describe_cache()->set_name(name);
  WINNOW_ASSIGN_OR_RETURN(const auto answers, fleet_->AskAny(call));
  return Cache(fleet_, answers.front().reply->describe_cache().cache());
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
  WINNOW_ASSIGN_OR_RETURN(const Batch batch, Batch::Of(*fleet_, cuts));
  WINNOW_RETURN_IF_ERROR(batch.CheckSubmittedWrites());
  const std::string key = RandomHex(client::kKeyDigits);
  std::map<int, Sequence> made;
  absl::Status status = batch.CallEach(
      [&](int i, v1::SessionRequest& call) {
        call.mutable_fork_sequences()->set_idempotency_key(key);
        auto& item = *call.mutable_fork_sequences()->add_items();
        item.set_sequence(batch[i]->handle());
        if (cuts[i].length) item.set_length(*cuts[i].length);
      },
      [&](const client::Share& share, const v1::SessionResponse& reply) {
        for (int i = 0; const v1::Sequence& fork : reply.fork_sequences().sequences()) {
          made.emplace(share.items[i++], Sequence(RemoteSequence::Track(share.server, fork)));
        }
      });
  std::vector<Sequence> forks;
  forks.reserve(made.size());
  for (auto& [item, fork] : made) forks.push_back(std::move(fork));
  if (status.ok()) return forks;
  for (const Sequence& fork : forks) fork.remote_->Discard();
  status.ErasePayload(kLandedPayload);
  return status;
}

absl::Status Client::Truncate(std::span<const Cut> cuts) const {
  WINNOW_RETURN_IF_ERROR(CheckLengths(cuts, "truncation"));
  WINNOW_ASSIGN_OR_RETURN(const Batch batch, Batch::Of(*fleet_, cuts));
  return batch.CallEach(
      [&](int i, v1::SessionRequest& call) {
        auto& item = *call.mutable_truncate_sequences()->add_items();
        item.set_sequence(batch[i]->handle());
        item.set_length(*cuts[i].length);
        item.set_serial(batch[i]->NextSerial());
      },
      [&](const client::Share& share, const v1::SessionResponse& reply) {
        for (int i = 0; const v1::Sequence& state : reply.truncate_sequences().sequences()) {
          RemoteSequence& sequence = *batch[share.items[i++]];
          sequence.Update(state);
          sequence.ForgetSubmitted();
        }
      });
}

absl::Status Client::Reserve(std::span<const Cut> cuts) const {
  WINNOW_RETURN_IF_ERROR(CheckLengths(cuts, "a reservation"));
  WINNOW_ASSIGN_OR_RETURN(const Batch batch, Batch::Of(*fleet_, cuts));
  return batch.CallEach([&](int i, v1::SessionRequest& call) {
    auto& item = *call.mutable_reserve_sequences()->add_items();
    item.set_sequence(batch[i]->handle());
    item.set_length(*cuts[i].length);
  });
}

absl::Status Client::Release(std::span<const Sequence> sequences) const {
  if (client::InSignalHandler()) {
    // The calls that a release would wait for may be waiting for the handler.
    for (const Sequence& one : sequences) RemoteSequence::Latest(one.remote_)->Discard();
    return absl::OkStatus();
  }
  WINNOW_ASSIGN_OR_RETURN(const Batch batch, Batch::Of(*fleet_, sequences));
  return batch.CallEach([&](int i, v1::SessionRequest& call) {
    call.mutable_release_sequences()->add_sequences(batch[i]->handle());
    // Even if the call fails, the lease will now end.
    batch[i]->server()->leases.Forget(batch[i]->handle());
  });
}

Operators Client::ops() const { return {fleet_->home(), /*keep=*/false}; }

void Client::Close() const { fleet_->Close(); }

}  // namespace winnow
