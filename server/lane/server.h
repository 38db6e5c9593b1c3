#pragma once

#include <memory>
#include <string>
#include <thread>

#include "server/engine/engine.h"
#include "server/lane/tickets.h"
#include "winnow/unix_socket.h"

namespace winnow {

struct LaneOptions {
  // unix:PATH, or "auto" for a random abstract name, which reaches the same network namespace.
  std::string address = "auto";
  // A lane's region. Larger calls take a slower way through the same lane.
  int64_t region_bytes = 32 << 20;
  int max_lanes = 64;
};

// Serves an engine through shared memory, with a thread per lane. See common/winnow/lane.h.
class LaneServer {
 public:
  static absl::StatusOr<std::unique_ptr<LaneServer>> Start(Engine& engine, LaneOptions options);
  // Closes all lanes, once their calls are answered.
  ~LaneServer();

  const std::string& socket() const { return name_; }
  absl::StatusOr<std::string> IssueTicket(const CallOptions& caller) {
    return tickets_.Issue(caller);
  }

 private:
  LaneServer(Engine& engine, LaneOptions options, std::string name, wire::Descriptor listener);

  void Accept(const std::stop_token& stop);
  absl::Status Serve(int socket);

  Engine& engine_;
  const LaneOptions options_;
  const std::string name_;
  const wire::Descriptor listener_;
  LaneTickets tickets_;
  std::jthread acceptor_;
};

}  // namespace winnow
