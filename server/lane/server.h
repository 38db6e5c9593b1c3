#pragma once

#include <memory>
#include <string>

#include "server/engine/engine.h"
#include "server/lane/tickets.h"
#include "server/listener.h"
#include "server/threads.h"

namespace winnow {

struct LaneOptions {
  // unix:PATH, or "auto" for a random abstract name, which reaches the same network namespace.
  std::string address = "auto";
  // A lane's region. Larger calls take a slower way through the same lane.
  int64_t region_bytes = 32 << 20;
  int max_lanes = 64;
};

// Serves an engine through shared memory, with a thread per lane. See common/winnow/lane.h. When
// this goes, it closes all lanes, once their calls are answered.
class LaneServer {
 public:
  static absl::StatusOr<std::unique_ptr<LaneServer>> Start(Engine& engine, LaneOptions options);

  const std::string& socket() const { return listener_->unix_name(); }
  absl::StatusOr<std::string> IssueTicket(const CallOptions& caller) {
    return tickets_.Issue(caller);
  }

 private:
  LaneServer(Engine& engine, LaneOptions options, std::unique_ptr<Listener> listener);

  void Accept(wire::Descriptor socket);
  absl::Status Serve(int socket);

  Engine& engine_;
  const LaneOptions options_;
  SessionTable lanes_;
  LaneTickets tickets_{engine_.options(), lanes_};
  Threads threads_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace winnow
