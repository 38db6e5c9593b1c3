// winnow-server
#include <malloc.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "absl/flags/flag.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/server.h"
#include "spdlog/sinks/stdout_color_sinks.h"
#include "spdlog/spdlog.h"
#include "winnow/flags.h"
#include "winnow/status_macros.h"

using winnow::ByteSize;
using winnow::EngineOptions;
using winnow::LaneOptions;
using winnow::TimeSpan;

ABSL_FLAG(std::string, listen, "127.0.0.1:50051", "Where to serve gRPC: HOST:PORT or unix:PATH.");
ABSL_FLAG(std::string, lane_listen, LaneOptions().address,
          "Where clients on this host get shared memory: unix:PATH, auto, or empty for nowhere.");
ABSL_FLAG(ByteSize, lane_size, {LaneOptions().region_bytes},
          "A lane's pinned memory, for one call's q, k, v and output.");
ABSL_FLAG(int, max_lanes, LaneOptions().max_lanes, "The most lanes. A call in flight takes one.");
ABSL_FLAG(std::string, metrics_listen, "127.0.0.1:9464",
          "Where to serve /metrics: HOST:PORT, or empty for nowhere.");
ABSL_FLAG(winnow::Device, device, {}, "cpu, cuda:N, or auto for the first GPU if there is one.");
ABSL_FLAG(ByteSize, memory, {EngineOptions().memory_bytes}, "The pool that all caches share.");
ABSL_FLAG(ByteSize, host_memory, {EngineOptions().host_memory_bytes},
          "Pinned memory for the keys and values of caches that ask for it.");
ABSL_FLAG(ByteSize, workspace, {EngineOptions().workspace_bytes},
          "Memory for each of the two launches in flight, beside the pool.");
ABSL_FLAG(ByteSize, slice, {EngineOptions().slice_bytes},
          "While others decode, a long request runs in slices that take as long as reading this.");
ABSL_FLAG(ByteSize, max_request_size, {EngineOptions().max_request_bytes},
          "The limit on a request's tensors, and on each tensor of its reply.");
ABSL_FLAG(int, max_batch, EngineOptions().max_batch, "The most sequences in one request.");
ABSL_FLAG(int, max_queue, EngineOptions().max_queue, "The most requests waiting or running.");
ABSL_FLAG(ByteSize, max_queue_size, {EngineOptions().max_queue_bytes},
          "The most host memory that requests may take together.");
ABSL_FLAG(TimeSpan, lease, {EngineOptions().lease.count()},
          "How long an unused sequence lives, unless it asks otherwise.");
ABSL_FLAG(TimeSpan, max_lease, {EngineOptions().max_lease.count()},
          "The longest lease that a sequence may ask for.");
ABSL_FLAG(double, audit_rate, EngineOptions().audit_rate,
          "The share of sparse steps to repeat densely in idle time, for the audit metrics.");

namespace winnow {
namespace {

// How often leases and the device's health are looked at.
constexpr timespec kTick = {.tv_sec = 0, .tv_nsec = 250'000'000};

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(Device device) {
  if (device.kind == Device::Kind::kCpu) return CreateCpuBackend();
  auto gpu = CreateCudaBackend(device.ordinal);
  if (gpu.ok() || device.kind == Device::Kind::kCuda) return gpu;
  spdlog::warn("using the CPU back end: {}", std::string(gpu.status().message()));
  return CreateCpuBackend();
}

absl::Status Serve() {
  // Blocked before any thread starts, so that only the loop below receives them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);

  Metrics metrics;
  WINNOW_ASSIGN_OR_RETURN(auto backend, OpenBackend(absl::GetFlag(FLAGS_device)));
  spdlog::info("winnow {} as process {}", WINNOW_VERSION, getpid());
  spdlog::info("on {} ({}), with a pool of {}", backend->device(), backend->device_name(),
               AbslUnparseFlag(absl::GetFlag(FLAGS_memory)));
  WINNOW_ASSIGN_OR_RETURN(
      const auto engine,
      Engine::Create(std::move(backend),
                     {.memory_bytes = absl::GetFlag(FLAGS_memory).bytes,
                      .host_memory_bytes = absl::GetFlag(FLAGS_host_memory).bytes,
                      .workspace_bytes = absl::GetFlag(FLAGS_workspace).bytes,
                      .max_request_bytes = absl::GetFlag(FLAGS_max_request_size).bytes,
                      .max_batch = absl::GetFlag(FLAGS_max_batch),
                      .max_queue = absl::GetFlag(FLAGS_max_queue),
                      .max_queue_bytes = absl::GetFlag(FLAGS_max_queue_size).bytes,
                      .slice_bytes = absl::GetFlag(FLAGS_slice).bytes,
                      .lease = Seconds(absl::GetFlag(FLAGS_lease).seconds),
                      .max_lease = Seconds(absl::GetFlag(FLAGS_max_lease).seconds),
                      .audit_rate = absl::GetFlag(FLAGS_audit_rate),
                      .observer = &metrics}));
  if (const std::string address = absl::GetFlag(FLAGS_metrics_listen); !address.empty()) {
    WINNOW_ASSIGN_OR_RETURN(const std::string bound, metrics.Serve(address));
    spdlog::info("metrics on {}", bound);
  }
  std::unique_ptr<LaneServer> lanes;
  if (const std::string address = absl::GetFlag(FLAGS_lane_listen); !address.empty()) {
    WINNOW_ASSIGN_OR_RETURN(
        lanes, LaneServer::Start(*engine, {.address = address,
                                           .region_bytes = absl::GetFlag(FLAGS_lane_size).bytes,
                                           .max_lanes = absl::GetFlag(FLAGS_max_lanes)}));
  }
  WINNOW_ASSIGN_OR_RETURN(auto server,
                          RpcServer::Start(*engine, lanes.get(), absl::GetFlag(FLAGS_listen)));
  spdlog::info("listening on {}", server->address());

  while (engine->health().ok() && sigtimedwait(&stop_signals, nullptr, &kTick) < 0) {
    if (const int64_t expired = engine->ExpireLeases(); expired > 0) {
      spdlog::info("released {} sequences and stored objects whose leases ended", expired);
    }
  }
  spdlog::info("shutting down");
  server.reset();
  return engine->health();
}

}  // namespace
}  // namespace winnow

int main(int argc, char** argv) {
  winnow::ParseFlags(argc, argv, "winnow-server", "Serves sparse retrieval attention over gRPC.");
  // gRPC's buffers come and go with every call. Returning them to the system would cost page faults
  // that take longer than a step.
  mallopt(M_MMAP_THRESHOLD, 16 << 20);  // NOLINT(concurrency-mt-unsafe)
  mallopt(M_TRIM_THRESHOLD, 32 << 20);  // NOLINT(concurrency-mt-unsafe)
  spdlog::set_default_logger(spdlog::stderr_color_mt("winnow"));
  const absl::Status status = winnow::Serve();
  if (status.ok()) return EXIT_SUCCESS;
  spdlog::critical("{}", std::string(status.message()));
  return EXIT_FAILURE;
}
