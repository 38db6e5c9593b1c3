#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/device/backend.h"
#include "server/engine/admin.h"
#include "server/engine/attention/auditor.h"
#include "server/engine/options.h"
#include "server/engine/scheduling/scheduler.h"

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
  HostMemory& host_memory() { return state_.host_memory; }

  // Releases what has outlived its lease, and returns how much that was. The owner of the engine
  // calls this from time to time. It waits in line.
  int64_t ExpireLeases();
  // Refuses new requests, undoes the lengthy ones, and waits for the others.
  void Stop() { scheduler_.Stop(); }

  // None of the rest waits for any work.
  //
  // Takes stored objects too, and returns the indices of those that are lost.
  std::vector<int> Renew(const Identity& caller, std::span<const absl::string_view> handles) {
    return state_.Renew(caller, handles);
  }
  absl::Status Drain(const Identity& caller, bool undo) {
    return winnow::Drain(state_, caller, undo);
  }
  // Drains, for good.
  void Close() { state_.admission = Admission::kClosing; }
  bool draining() const { return state_.draining(); }
  // Of all tenants.
  Usage usage() const { return scheduler_.usage(); }
  // An error once the device has failed or hung.
  absl::Status health() const { return scheduler_.health(); }
  // Also while it drains.
  absl::Status readiness() const {
    return draining() ? absl::UnavailableError("the server is draining") : health();
  }
  const EngineOptions& options() const { return state_.options; }

 private:
  Engine(std::unique_ptr<Backend> backend, Buffer memory, Buffer host_memory,
         Pipeline::Launches launches, EngineOptions options);

  std::unique_ptr<Backend> backend_;
  Buffer memory_;
  Buffer host_memory_;
  State state_;
  Scheduler scheduler_;
  Auditor auditor_{state_, scheduler_};
};

}  // namespace winnow
