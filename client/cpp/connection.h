#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "grpcpp/security/credentials.h"
#include "session.h"
#include "winnow/types.h"

namespace winnow::client {

// The length of random names, such as the keys that make creation safe to retry.
inline constexpr size_t kKeyDigits = 32;

// How hard a call tries. Only the first takes a lane.
enum class Effort : uint8_t {
  kFull,
  kBackground,  // Ignores `interrupted`.
  kOnce,        // Does not wait for a server that cannot be reached.
  kQuick,       // Nor more than a moment for one that is slow.
};

using Credentials = std::shared_ptr<grpc::ChannelCredentials>;

// Also checks the rest of the options.
absl::StatusOr<Credentials> CredentialsFor(const ClientOptions& options);

// The sessions with one server. Each call in flight has one to itself.
class Connection {
 public:
  Connection(std::string address, ClientOptions options, const Credentials& credentials);

  // Takes the data out of a large request's tensors.
  absl::StatusOr<v1::SessionResponse> Call(v1::SessionRequest& request,
                                           Effort effort = Effort::kFull);

  OpenedSession Take(Effort effort, const Patience& patience) ABSL_LOCKS_EXCLUDED(mutex_);
  void Return(Effort effort, std::unique_ptr<Session> session) ABSL_LOCKS_EXCLUDED(mutex_);
  void DropIdleSessions() ABSL_LOCKS_EXCLUDED(mutex_);
  void Close();

  const std::string& address() const { return address_; }
  const ClientOptions& options() const { return options_; }
  bool closed() const { return closed_; }
  uint64_t NextId() { return next_id_++; }
  // Whether a call would not have to connect first. If it would, connecting begins.
  bool Ready() const { return endpoint_.channel->GetState(true) == GRPC_CHANNEL_READY; }

  // As of the latest call.
  std::atomic<bool> lost = false;
  std::atomic<bool> draining = false;

 private:
  bool UsesLane(Effort effort) const { return options_.shared_memory && effort == Effort::kFull; }

  const std::string address_;
  const ClientOptions options_;
  const Endpoint endpoint_;
  std::atomic<uint64_t> next_id_ = 1;
  std::atomic<bool> closed_ = false;

  absl::Mutex mutex_;
  // Streams, and lanes.
  std::array<std::vector<std::unique_ptr<Session>>, 2> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow::client
