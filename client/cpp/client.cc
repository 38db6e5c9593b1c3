#include "winnow/client.h"

#include "convert.h"
#include "visit.h"
#include "winnow/random.h"
#include "winnow/status_macros.h"

namespace winnow {

absl::StatusOr<Client> Client::Connect(const std::string& address, ClientOptions options) {
  if (!(options.timeout.count() > 0 && options.retry_for.count() >= 0)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "timeout is %g seconds and retry_for %g: they must be above 0 and at least 0",
        options.timeout.count(), options.retry_for.count()));
  }
  if (options.max_in_flight < 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("max_in_flight is %d, and must be at least 1", options.max_in_flight));
  }
  Client client(std::make_shared<client::Core>(address, std::move(options)));
  WINNOW_RETURN_IF_ERROR(client.Status().status());
  return client;
}

absl::StatusOr<Cache> Client::DeclareCache(const std::string& name, const CacheSpec& spec) const {
  v1::SessionRequest call;
  call.mutable_create_cache()->set_name(name);
  client::Encode(spec, *call.mutable_create_cache()->mutable_spec());
  WINNOW_ASSIGN_OR_RETURN(const auto reply, core_->connection.Call(call));
  return Cache(core_, client::Decode(reply.create_cache().cache()));
}

absl::StatusOr<Cache> Client::OpenCache(const std::string& name) const {
  WINNOW_ASSIGN_OR_RETURN(CacheInfo info, Cache(core_, {.name = name}).Describe());
  return Cache(core_, std::move(info));
}

absl::StatusOr<std::vector<CacheInfo>> Client::ListCaches() const {
  v1::SessionRequest call;
  call.mutable_list_caches();
  WINNOW_ASSIGN_OR_RETURN(const auto reply, core_->connection.Call(call));
  std::vector<CacheInfo> caches;
  for (const v1::Cache& cache : reply.list_caches().caches())
    caches.push_back(client::Decode(cache));
  return caches;
}

absl::Status Client::DeleteCache(const std::string& name, bool force) const {
  v1::SessionRequest call;
  call.mutable_delete_cache()->set_name(name);
  call.mutable_delete_cache()->set_force(force);
  return core_->connection.Call(call).status();
}

absl::StatusOr<std::vector<Sequence>> Client::Fork(std::span<const Cut> cuts) const {
  const client::Visit visit(core_, cuts);
  v1::SessionRequest call;
  v1::ForkSequencesRequest& request = *call.mutable_fork_sequences();
  request.set_idempotency_key(RandomHex(client::kKeyDigits));
  for (int i = 0; const Cut& cut : cuts) {
    auto& item = *request.add_items();
    item.set_sequence(visit.handle(i++));
    if (cut.length) item.set_length(*cut.length);
  }
  WINNOW_ASSIGN_OR_RETURN(const auto reply, visit.Call(call));
  std::vector<Sequence> forks;
  for (const v1::Sequence& fork : reply.fork_sequences().sequences()) {
    forks.push_back(Sequence(visit.core(), visit.core()->tracker.Track(fork)));
  }
  return forks;
}

absl::Status Client::Truncate(std::span<const Cut> cuts) const {
  const client::Visit visit(core_, cuts);
  v1::SessionRequest call;
  v1::TruncateSequencesRequest& request = *call.mutable_truncate_sequences();
  for (int i = 0; const Cut& cut : cuts) {
    if (!cut.length)
      return absl::InvalidArgumentError("length is missing, and truncation needs one");
    auto& item = *request.add_items();
    item.set_sequence(visit.handle(i));
    item.set_length(*cut.length);
    item.set_serial(visit[i++].tracked->NextSerial());
  }
  WINNOW_ASSIGN_OR_RETURN(const auto reply, visit.Call(call));
  for (int i = 0; const v1::Sequence& state : reply.truncate_sequences().sequences()) {
    visit[i].tracked->Update(state);
    visit[i++].tracked->ForgetFlights();
  }
  return absl::OkStatus();
}

absl::Status Client::Release(std::span<const Sequence> sequences) const {
  const client::Visit visit(core_, sequences);
  WINNOW_RETURN_IF_ERROR(visit.status());
  v1::SessionRequest call;
  v1::ReleaseSequencesRequest& request = *call.mutable_release_sequences();
  for (size_t i = 0; i < sequences.size(); ++i) {
    request.add_sequences(visit.handle(i));
    // Even if the call fails, the lease will now end.
    visit[i].core->tracker.Forget(visit.handle(i));
  }
  return visit.Call(call).status();
}

absl::StatusOr<ServerStatus> Client::Status() const {
  core_->tracker.ReleaseDropped();
  v1::SessionRequest call;
  call.mutable_get_status();
  WINNOW_ASSIGN_OR_RETURN(const auto reply, core_->connection.Call(call));
  const v1::GetStatusResponse& status = reply.get_status();
  return ServerStatus{.version = status.version(),
                      .device = status.device(),
                      .device_name = status.device_name(),
                      .total_bytes = status.total_bytes(),
                      .free_bytes = status.free_bytes(),
                      .pages_in_use = status.pages_in_use(),
                      .caches = status.caches(),
                      .sequences = status.sequences(),
                      .host_total_bytes = status.host_total_bytes(),
                      .host_free_bytes = status.host_free_bytes()};
}

void Client::Close() const { core_->tracker.Stop(); }

}  // namespace winnow
