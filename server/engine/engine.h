#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/device/backend.h"
#include "server/engine/auditor.h"
#include "server/engine/options.h"
#include "server/engine/scheduler.h"

namespace winnow {

// A device, the state that lives on it, and the scheduler that guards both. Thread-safe.
class Engine {
 public:
  static absl::StatusOr<std::unique_ptr<Engine>> Create(std::unique_ptr<Backend> backend,
                                                        EngineOptions options);

  // Where every request's jobs run.
  Scheduler& scheduler() { return scheduler_; }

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
