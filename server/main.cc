// winnow-server: its flags.
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "absl/flags/flag.h"
#include "server/metrics/log.h"
#include "server/process.h"
#include "spdlog/spdlog.h"
#include "winnow/flags.h"
#include "winnow/status_macros.h"

using winnow::ByteSize;
using winnow::EngineOptions;
using winnow::LaneOptions;
using winnow::ProcessOptions;
using winnow::RpcOptions;
using winnow::TimeSpan;

ABSL_FLAG(std::string, listen, RpcOptions().address,
          "Where to serve gRPC: HOST:PORT or unix:PATH.");
ABSL_FLAG(std::string, tokens, "", "A file of bearer tokens, with lines of TOKEN TENANT [admin].");
ABSL_FLAG(std::string, tls_certificate, "", "The server's certificate chain, in PEM.");
ABSL_FLAG(std::string, tls_key, "", "Its private key, in PEM.");
ABSL_FLAG(std::string, tls_client_ca, "", "Clients need a certificate from these roots, in PEM.");
ABSL_FLAG(bool, allow_unauthenticated, false,
          "Listen beyond loopback with neither tokens nor client certificates.");
ABSL_FLAG(std::string, health_listen, "",
          "Where to serve /livez and /readyz: HOST:PORT, or empty for nowhere.");
ABSL_FLAG(std::string, log_format, "text", "text or json.");
ABSL_FLAG(std::string, lane_listen, LaneOptions().address,
          "Where clients on this host get shared memory: unix:PATH, auto, or empty for nowhere.");
ABSL_FLAG(ByteSize, lane_size, {LaneOptions().region_bytes},
          "A lane's pinned memory, for one call's q, k, v and output.");
ABSL_FLAG(int, max_lanes, LaneOptions().max_lanes, "The most lanes. A call in flight takes one.");
ABSL_FLAG(std::string, metrics_listen, ProcessOptions().metrics_address,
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
ABSL_FLAG(ByteSize, max_message_size, {EngineOptions().max_message_bytes},
          "The limit on one message, which a session's tensors need not fit in.");
ABSL_FLAG(ByteSize, max_tensor_size, {EngineOptions().max_tensor_bytes},
          "The limit on each tensor that a request carries.");
ABSL_FLAG(int, max_tensor_rank, EngineOptions().max_tensor_rank,
          "The most dimensions of a tensor.");
ABSL_FLAG(int, max_streams, RpcOptions().max_streams,
          "The most gRPC sessions, and apart from those the most unary calls.");
ABSL_FLAG(int, max_caches, EngineOptions().max_caches, "The most caches of one tenant.");
ABSL_FLAG(int, max_sequences, EngineOptions().max_sequences, "The most sequences of one tenant.");
ABSL_FLAG(int, max_stored, EngineOptions().max_stored,
          "The most stored tensors, patterns and matrices of one tenant.");
ABSL_FLAG(ByteSize, max_tenant_memory, {}, "One tenant's share of --memory. 0 is all.");
ABSL_FLAG(ByteSize, max_tenant_host_memory, {}, "One tenant's share of --host_memory. 0 is all.");
ABSL_FLAG(int, max_queue, EngineOptions().max_queue, "The most requests waiting or running.");
ABSL_FLAG(ByteSize, max_queue_size, {EngineOptions().max_queue_bytes},
          "The most host memory that requests may take together.");
ABSL_FLAG(ByteSize, max_overhead, {},
          "All host memory beside the pools and workspaces. 0 is half of what is left at start.");
ABSL_FLAG(TimeSpan, lease, {EngineOptions().lease.count()},
          "How long an unused sequence lives, unless it asks otherwise.");
ABSL_FLAG(TimeSpan, max_lease, {EngineOptions().max_lease.count()},
          "The longest lease that a sequence may ask for.");
ABSL_FLAG(TimeSpan, drain_timeout, {ProcessOptions().drain_timeout.count()},
          "After SIGTERM, how long live sequences are still served.");
ABSL_FLAG(bool, stop_with_stdin, false, "Stop once the pipe on the standard input is closed.");
ABSL_FLAG(TimeSpan, launch_timeout, {EngineOptions().launch_timeout.count()},
          "A launch that takes longer is taken for hung, and ends the server.");
ABSL_FLAG(double, audit_rate, EngineOptions().audit_rate,
          "The share of sparse steps to repeat densely in idle time, for the audit metrics.");

namespace winnow {
namespace {

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(Device device) {
  if (device.kind == Device::Kind::kCpu) return CreateCpuBackend();
  auto gpu = CreateCudaBackend(device.ordinal);
  if (gpu.ok() || device.kind == Device::Kind::kCuda) return gpu;
  spdlog::warn("using the CPU back end: {}", std::string(gpu.status().message()));
  return CreateCpuBackend();
}

ProcessOptions OptionsFromFlags() {
  using absl::GetFlag;
  return {.engine = {.memory_bytes = GetFlag(FLAGS_memory).bytes,
                     .host_memory_bytes = GetFlag(FLAGS_host_memory).bytes,
                     .workspace_bytes = GetFlag(FLAGS_workspace).bytes,
                     .max_request_bytes = GetFlag(FLAGS_max_request_size).bytes,
                     .max_message_bytes = GetFlag(FLAGS_max_message_size).bytes,
                     .max_tensor_bytes = GetFlag(FLAGS_max_tensor_size).bytes,
                     .max_tensor_rank = GetFlag(FLAGS_max_tensor_rank),
                     .max_batch = GetFlag(FLAGS_max_batch),
                     .max_caches = GetFlag(FLAGS_max_caches),
                     .max_sequences = GetFlag(FLAGS_max_sequences),
                     .max_stored = GetFlag(FLAGS_max_stored),
                     .max_tenant_memory_bytes = GetFlag(FLAGS_max_tenant_memory).bytes,
                     .max_tenant_host_memory_bytes = GetFlag(FLAGS_max_tenant_host_memory).bytes,
                     .max_queue = GetFlag(FLAGS_max_queue),
                     .max_queue_bytes = GetFlag(FLAGS_max_queue_size).bytes,
                     .max_overhead_bytes = GetFlag(FLAGS_max_overhead).bytes,
                     .slice_bytes = GetFlag(FLAGS_slice).bytes,
                     .lease = Seconds(GetFlag(FLAGS_lease).seconds),
                     .max_lease = Seconds(GetFlag(FLAGS_max_lease).seconds),
                     .launch_timeout = Seconds(GetFlag(FLAGS_launch_timeout).seconds),
                     .audit_rate = GetFlag(FLAGS_audit_rate)},
          .rpc = {.address = GetFlag(FLAGS_listen),
                  .tokens = GetFlag(FLAGS_tokens),
                  .tls_certificate = GetFlag(FLAGS_tls_certificate),
                  .tls_key = GetFlag(FLAGS_tls_key),
                  .tls_client_ca = GetFlag(FLAGS_tls_client_ca),
                  .allow_unauthenticated = GetFlag(FLAGS_allow_unauthenticated),
                  .max_streams = GetFlag(FLAGS_max_streams)},
          .lanes = {.address = GetFlag(FLAGS_lane_listen),
                    .region_bytes = GetFlag(FLAGS_lane_size).bytes,
                    .max_lanes = GetFlag(FLAGS_max_lanes)},
          .metrics_address = GetFlag(FLAGS_metrics_listen),
          .health_address = GetFlag(FLAGS_health_listen),
          .drain_timeout = Seconds(GetFlag(FLAGS_drain_timeout).seconds),
          .stop_with_stdin = GetFlag(FLAGS_stop_with_stdin)};
}

absl::Status Run() {
  BlockStopSignals();
  WINNOW_RETURN_IF_ERROR(StartLog(absl::GetFlag(FLAGS_log_format)));
  WINNOW_ASSIGN_OR_RETURN(auto backend, OpenBackend(absl::GetFlag(FLAGS_device)));
  spdlog::info("winnow {} as process {}", WINNOW_VERSION, getpid());
  spdlog::info("on {} ({}), with a pool of {}", backend->device(), backend->device_name(),
               AbslUnparseFlag(absl::GetFlag(FLAGS_memory)));
  return Serve(std::move(backend), OptionsFromFlags());
}

}  // namespace
}  // namespace winnow

int main(int argc, char** argv) {
  winnow::ParseFlags(argc, argv, "winnow-server", "Serves sparse retrieval attention over gRPC.");
  // gRPC's buffers come and go with every call. Returning them to the system would cost page faults
  // that take longer than a step.
  mallopt(M_MMAP_THRESHOLD, 16 << 20);  // NOLINT(concurrency-mt-unsafe)
  mallopt(M_TRIM_THRESHOLD, 32 << 20);  // NOLINT(concurrency-mt-unsafe)
  // Each arena keeps that much, and by default there are eight for every core.
  mallopt(M_ARENA_MAX, 2);  // NOLINT(concurrency-mt-unsafe)
  // The log's reader may go away.
  std::signal(SIGPIPE, SIG_IGN);
  // Each connection takes a descriptor.
  if (rlimit files; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  const absl::Status status = winnow::Run();
  if (status.ok()) return EXIT_SUCCESS;
  spdlog::critical("{}", std::string(status.message()));
  return EXIT_FAILURE;
}
