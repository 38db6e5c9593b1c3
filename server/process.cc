#include "server/process.h"

#include <poll.h>

#include <condition_variable>
#include <csignal>
#include <cstdlib>

#include "server/engine/requests/check.h"
#include "server/metrics/http.h"
#include "server/metrics/metrics.h"
#include "server/rpc/server.h"
#include "server/running_clock.h"
#include "spdlog/spdlog.h"

namespace winnow {
namespace {

// How often leases, tokens and the standard input are looked at.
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

// Calls `work` this often, until the thread goes.
std::jthread Every(std::chrono::nanoseconds period, std::function<void()> work) {
  return std::jthread([period, work = std::move(work)](const std::stop_token& stop) {
    std::mutex unshared;
    std::unique_lock lock(unshared);
    while (!stop.stop_requested()) {
      work();
      std::condition_variable_any().wait_for(lock, stop, period, [] { return false; });
    }
  });
}

// A hung launch holds its threads for good, so nothing is shut down in order.
void ExitIfFailed(const Engine& engine) {
  const absl::Status health = engine.health();
  if (health.ok()) return;
  spdlog::critical("{}", std::string(health.message()));
  std::this_thread::sleep_for(kLastWords);
  std::_Exit(EXIT_FAILURE);
}

void ExpireLeases(Engine& engine) {
  if (const int64_t expired = engine.ExpireLeases(); expired > 0) {
    spdlog::info("released {} sequences, pages and stored objects whose leases ended", expired);
  }
}

void ReloadTokens(Gate& gate) {
  if (const absl::StatusOr<bool> reloaded = gate.ReloadTokens(); !reloaded.ok()) {
    spdlog::error("keeping the earlier tokens: {}", std::string(reloaded.status().message()));
  } else if (*reloaded) {
    spdlog::info("took up the changed tokens");
  }
}

// These tell nothing but the server's health, and are for those who have no certificate.
HttpServer::Page Probe(const Engine& engine, absl::string_view path) {
  if (path != "/livez" && path != "/readyz") return {};
  const bool ok = (path == "/livez" ? engine.health() : engine.readiness()).ok();
  return ok ? HttpServer::Page{200} : HttpServer::Page{503, "NOT_SERVING"};
}

// Null for an empty address.
absl::StatusOr<std::unique_ptr<HttpServer>> ServeHttp(const char* what, const std::string& address,
                                                      HttpServer::Handler handler) {
  if (address.empty()) return nullptr;
  WINNOW_ASSIGN_OR_RETURN(
      auto server, HttpServer::Start(absl::StrCat(what, "_listen"), address, std::move(handler)));
  spdlog::info("{} on {}", what, server->address());
  return server;
}

// Returns the signal, or 0 once `over` or the standard input has ended. It never waits for work.
int AwaitSignal(const ProcessOptions& options, absl::FunctionRef<bool()> over) {
  const sigset_t signals = StopSignals();
  const timespec tick = {.tv_sec = 0, .tv_nsec = kTick.count()};
  pollfd input = {.fd = options.stop_with_stdin ? STDIN_FILENO : -1};
  while (!over() && poll(&input, 1, 0) <= 0) {
    if (const int signal = sigtimedwait(&signals, nullptr, &tick); signal > 0) return signal;
  }
  return 0;
}

void DrainFor(Engine& engine, const ProcessOptions& options) {
  engine.Close();
  spdlog::info("draining {} sequences, for at most {} seconds", engine.usage().sequences,
               options.drain_timeout.count());
  AwaitSignal(options, [&, start = Clock::now()] {
    const Usage left = engine.usage();
    return left.sequences + left.allocated_bytes == 0 ||
           Clock::now() - start >= options.drain_timeout;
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
  Metrics metrics;
  RunningClock clock;
  options.engine.observer = &metrics;
  options.engine.now = [&] { return clock.now(); };
  WINNOW_ASSIGN_OR_RETURN(const auto engine, Engine::Create(std::move(backend), options.engine));
  const std::jthread watchdog = Every(RunningClock::kTickEvery, [&] {
    clock.Tick();
    ExitIfFailed(*engine);
  });
  const std::jthread lease_keeper = Every(kTick, [&] { ExpireLeases(*engine); });
  const auto scrape = [&](absl::string_view path) {
    return path == "/metrics" ? HttpServer::Page{200, metrics.Scrape(*engine)} : HttpServer::Page();
  };
  WINNOW_ASSIGN_OR_RETURN(const auto scrapes,
                          ServeHttp("metrics", options.metrics_address, scrape));
  std::unique_ptr<LaneServer> lanes;
  if (!options.lanes.address.empty()) {
    WINNOW_ASSIGN_OR_RETURN(lanes, LaneServer::Start(*engine, options.lanes));
  }
  WINNOW_ASSIGN_OR_RETURN(const auto server, RpcServer::Start(*engine, lanes.get(), options.rpc));
  const std::jthread token_keeper = Every(kTick, [&] { ReloadTokens(server->gate()); });
  WINNOW_ASSIGN_OR_RETURN(const auto probes, ServeHttp("health", options.health_address,
                                                       std::bind_front(Probe, std::cref(*engine))));
  spdlog::info("listening on {}", server->address());

  if (AwaitSignal(options, [] { return false; }) == SIGTERM) DrainFor(*engine, options);
  spdlog::info("shutting down, with {} sequences left", engine->usage().sequences);
  return absl::OkStatus();
}

}  // namespace winnow
