#include "server/engine/engine.h"

#include "winnow/status_macros.h"

namespace winnow {

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(std::unique_ptr<Backend> backend,
                                                       EngineOptions options) {
  WINNOW_RETURN_IF_ERROR(options.Check());
  static Observer nobody;
  if (options.observer == nullptr) options.observer = &nobody;
  WINNOW_ASSIGN_OR_RETURN(auto launches,
                          Pipeline::CreateLaunches(*backend, options.workspace_bytes));
  WINNOW_ASSIGN_OR_RETURN(Buffer memory, backend->Allocate(options.memory_bytes));
  Buffer host_memory;
  if (options.host_memory_bytes > 0) {
    WINNOW_ASSIGN_OR_RETURN(host_memory, backend->AllocateHost(options.host_memory_bytes));
  }
  if (options.max_overhead_bytes == 0) options.max_overhead_bytes = DefaultOverheadBytes();
  return std::unique_ptr<Engine>(new Engine(std::move(backend), std::move(memory),
                                            std::move(host_memory), std::move(launches),
                                            std::move(options)));
}

Engine::Engine(std::unique_ptr<Backend> backend, Buffer memory, Buffer host_memory,
               Pipeline::Launches launches, EngineOptions options)
    : backend_(std::move(backend)),
      memory_(std::move(memory)),
      host_memory_(std::move(host_memory)),
      state_(std::move(options), *backend_, memory_.get(), host_memory_.get()),
      scheduler_(state_, std::move(launches)) {}

int64_t Engine::ExpireLeases() {
  int64_t expired = 0;
  auto job = std::make_unique<ImmediateJob>([&](State& state, Tenant& /*tenant*/) {
    const Clock::time_point now = state.options.now();
    for (const auto& [name, tenant] : state.tenants) expired += tenant->handles.Expire(now);
    return absl::OkStatus();
  });
  scheduler_.Continue(std::move(job), {}, {}).IgnoreError();  // Only the device can fail it.
  return expired;
}

}  // namespace winnow
