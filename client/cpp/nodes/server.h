#pragma once

#include <deque>
#include <memory>

#include "nodes/leases.h"
#include "pages/front_end.h"
#include "transport/call.h"

namespace winnow::client {

// What a client keeps for one node. Thread-safe.
class Server {
 public:
  // A child of this process never destroys it, since its threads and sockets are the parent's.
  static std::shared_ptr<Server> Create(Route route, ClientOptions options,
                                        Credentials credentials);

  // A submitted call occupies a session until it ends. If `max_in_flight` do, the first of these
  // waits for the oldest.
  absl::Status MakeRoomForCall() ABSL_LOCKS_EXCLUDED(mutex_);
  void NoteSubmitted(std::shared_ptr<Call> call) ABSL_LOCKS_EXCLUDED(mutex_);

  const std::shared_ptr<Connection> connection;
  Leases leases{*connection};
  FrontEnd front_end{connection, leases};

 private:
  explicit Server(std::shared_ptr<Connection> own) : connection(std::move(own)) {}

  absl::Mutex mutex_;
  std::deque<std::shared_ptr<Call>> submitted_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow::client
