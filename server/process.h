// The server's life as a process: start-up, signals, draining and failure.
#pragma once

#include <memory>
#include <string>

#include "server/lane/server.h"
#include "server/rpc/options.h"

namespace winnow {

struct ProcessOptions {
  EngineOptions engine;
  RpcOptions rpc;
  // An empty address turns each of these three off.
  LaneOptions lanes;
  std::string metrics_address = "127.0.0.1:9464";
  std::string health_address;
  Seconds drain_timeout{300};
  // Stops as after SIGINT, once the pipe or terminal on the standard input is closed.
  bool stop_with_stdin = false;
};

// To be called before any thread starts, so that only Serve() receives them.
void BlockStopSignals();

// Serves until SIGINT, or until it has drained after SIGTERM. If the device fails or hangs, this
// ends the process instead of returning. A process calls it once.
absl::Status Serve(std::unique_ptr<Backend> backend, ProcessOptions options);

}  // namespace winnow
