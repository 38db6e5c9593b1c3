#include "server/process.h"

#include <condition_variable>
#include <csignal>
#include <cstdlib>

#include "server/engine/check.h"
#include "server/metrics/metrics.h"
#include "server/metrics/probes.h"
#include "server/rpc/server.h"
#include "spdlog/spdlog.h"

namespace winnow {
namespace {

// How often leases and the device's health are looked at.
constexpr std::chrono::nanoseconds kTick = std::chrono::milliseconds(250);
// For the running calls to be told of a failure, and for those who watch health to see it.
constexpr std::chrono::seconds kLastWords(1);

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  return signals;
}

// A hung launch holds its threads for good, so nothing is shut down in order.
void Watch(const std::stop_token& stop, const Engine& engine) {
  std::mutex unshared;
  std::unique_lock lock(unshared);
  absl::Status health;
  while ((health = engine.health()).ok()) {
    if (stop.stop_requested()) return;
    std::condition_variable_any().wait_for(lock, stop, kTick, [] { return false; });
  }
  spdlog::critical("{}", std::string(health.message()));
  std::this_thread::sleep_for(kLastWords);
  std::_Exit(EXIT_FAILURE);
}

absl::Status ServeHttp(auto& server, const char* what, const std::string& address) {
  if (address.empty()) return absl::OkStatus();
  WINNOW_ASSIGN_OR_RETURN(const int port, server.Serve(address));
  spdlog::info("{} on {}:{}", what, address.substr(0, address.rfind(':')), port);
  return absl::OkStatus();
}

// Returns the signal, or 0 once `over`.
int KeepHouse(Engine& engine, absl::FunctionRef<bool()> over) {
  const sigset_t signals = StopSignals();
  const timespec tick = {.tv_sec = 0, .tv_nsec = kTick.count()};
  while (!over()) {
    if (const int signal = sigtimedwait(&signals, nullptr, &tick); signal > 0) return signal;
    if (const int64_t expired = engine.ExpireLeases(); expired > 0) {
      spdlog::info("released {} sequences and stored objects whose leases ended", expired);
    }
  }
  return 0;
}

void DrainFor(Engine& engine, Seconds timeout) {
  engine.Close();
  spdlog::info("draining {} sequences, for at most {} seconds", engine.usage().sequences,
               timeout.count());
  KeepHouse(engine, [&, start = Clock::now()] {
    return engine.usage().sequences == 0 || Clock::now() - start >= timeout;
  });
}

}  // namespace

void BlockStopSignals() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

absl::Status Serve(std::unique_ptr<Backend> backend, ProcessOptions options) {
  if (options.drain_timeout < Seconds(0)) {
    return Invalid("drain_timeout is %g seconds, and must be at least 0",
                   options.drain_timeout.count());
  }
  // Never destroyed: its HTTP server would hold up the exit for two seconds.
  static Metrics& metrics = *new Metrics;
  options.engine.observer = &metrics;
  WINNOW_ASSIGN_OR_RETURN(const auto engine, Engine::Create(std::move(backend), options.engine));
  const std::jthread watchdog(Watch, std::cref(*engine));
  WINNOW_RETURN_IF_ERROR(ServeHttp(metrics, "metrics", options.metrics_address));
  std::unique_ptr<LaneServer> lanes;
  if (!options.lanes.address.empty()) {
    WINNOW_ASSIGN_OR_RETURN(lanes, LaneServer::Start(*engine, options.lanes));
  }
  WINNOW_ASSIGN_OR_RETURN(const auto server, RpcServer::Start(*engine, lanes.get(), options.rpc));
  Probes probes(*engine);
  WINNOW_RETURN_IF_ERROR(ServeHttp(probes, "health", options.health_address));
  spdlog::info("listening on {}", server->address());

  if (KeepHouse(*engine, [] { return false; }) == SIGTERM) DrainFor(*engine, options.drain_timeout);
  spdlog::info("shutting down, with {} sequences left", engine->usage().sequences);
  return absl::OkStatus();
}

}  // namespace winnow
