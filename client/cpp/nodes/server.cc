#include "nodes/server.h"

namespace winnow::client {

std::shared_ptr<Server> Server::Create(Route route, ClientOptions options,
                                       Credentials credentials) {
  return {new Server(std::make_shared<Connection>(std::move(route), std::move(options),
                                                  std::move(credentials))),
          [](const Server* server) {
            if (CheckNotForked().ok()) delete server;
          }};
}

absl::Status Server::MakeRoomForCall() {
  absl::ReleasableMutexLock lock(&mutex_);
  std::erase_if(submitted_, [](const auto& call) { return call->ended(); });
  if (std::ssize(submitted_) < connection->options().max_in_flight) return absl::OkStatus();
  const std::shared_ptr<Call> oldest = submitted_.front();
  lock.Release();
  return oldest->Wait();
}

void Server::NoteSubmitted(std::shared_ptr<Call> call) {
  absl::MutexLock lock(&mutex_);
  submitted_.push_back(std::move(call));
}

}  // namespace winnow::client
