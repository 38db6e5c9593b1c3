// A server inside the benchmark's process, on streams of its own. With one GPU, it stands in for a
// server on a second one. linked_server.py loads it.
#include <iostream>

#include "server/rpc/server.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

struct LinkedServer {
  // A negative number is the CPU.
  absl::Status Start(int gpu, int64_t memory_bytes) {
    WINNOW_ASSIGN_OR_RETURN(auto backend, gpu < 0 ? CreateCpuBackend() : CreateCudaBackend(gpu));
    WINNOW_ASSIGN_OR_RETURN(engine,
                            Engine::Create(std::move(backend), {.memory_bytes = memory_bytes}));
    WINNOW_ASSIGN_OR_RETURN(lanes, LaneServer::Start(*engine, {}));
    WINNOW_ASSIGN_OR_RETURN(rpc,
                            RpcServer::Start(*engine, lanes.get(), {.address = "127.0.0.1:0"}));
    return absl::OkStatus();
  }

  std::unique_ptr<Engine> engine;
  std::unique_ptr<LaneServer> lanes;
  std::unique_ptr<RpcServer> rpc;
};

std::optional<LinkedServer> running;

}  // namespace

extern "C" {

// Returns its address, or null.
[[gnu::visibility("default")]] const char* StartLinkedServer(int gpu, int64_t memory_bytes) {
  const absl::Status status = running.emplace().Start(gpu, memory_bytes);
  if (status.ok()) return running->rpc->address().c_str();
  std::cerr << status << '\n';
  return nullptr;
}

[[gnu::visibility("default")]] void StopLinkedServer() { running.reset(); }
}

}  // namespace winnow
