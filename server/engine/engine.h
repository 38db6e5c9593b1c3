#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "kernels/backend.h"
#include "server/engine/auditor.h"
#include "server/engine/draft.h"
#include "server/engine/options.h"
#include "server/engine/scheduler.h"

namespace winnow {

// All of Winnow but its transports. It speaks the messages of proto/winnow/v1, and is thread-safe.
class Engine {
 public:
  static absl::StatusOr<std::unique_ptr<Engine>> Create(std::unique_ptr<Backend> backend,
                                                        EngineOptions options);

  // Runs the request of any unary call, and blocks until it is done. `response` must be that
  // call's, and empty; after an error its contents are unspecified.
  absl::Status Execute(const google::protobuf::Message& request,
                       google::protobuf::Message& response, const CallOptions& call = {});
  // The same for an Append whose tokens are still arriving. It takes no part after an error.
  absl::Status Append(const v1::AppendRequest& request, NextPart next_part,
                      const CallOptions& call);

  // As in Backend, for a call's Region.
  absl::StatusOr<Buffer> Pin(std::span<std::byte> host) { return backend_->Pin(host); }
  Quota& quota() { return quota_; }

  // Releases what has outlived its lease, and returns how much that was. The owner of the engine
  // calls this from time to time.
  int64_t ExpireLeases();

  // Of all tenants. Like ExpireLeases(), this waits in line.
  Usage usage();

  // Drains, for good.
  void Close() { state_.admission = Admission::kClosing; }
  bool draining() const { return state_.draining(); }
  // Refuses new requests, and waits for the others.
  void Stop() { scheduler_.Stop(); }
  // An error once the device has failed or hung. This waits for nothing.
  absl::Status health() const { return scheduler_.health(); }
  // Also while it drains.
  absl::Status readiness() const {
    return draining() ? absl::UnavailableError("the server is draining") : health();
  }
  const EngineOptions& options() const { return state_.options; }

 private:
  Engine(std::unique_ptr<Backend> backend, Buffer memory, Buffer host_memory,
         Pipeline::Launches launches, EngineOptions options);

  // Runs it unless the queue is full, and tells the observer.
  absl::Status Admit(const std::string& method, const google::protobuf::Message& request,
                     const CallOptions& call, absl::FunctionRef<absl::Status()> run);

  // Runs it as the leader, however full the queue is.
  void Look(absl::FunctionRef<void(State&)> work);

  std::unique_ptr<Backend> backend_;
  Buffer memory_;
  Buffer host_memory_;
  State state_;
  Quota quota_{state_.options.max_queue_bytes};
  Scheduler scheduler_;
  Auditor auditor_{state_, scheduler_};
};

}  // namespace winnow
