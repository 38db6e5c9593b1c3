#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "nodes/server.h"
#include "winnow/address.h"

namespace winnow::client {

struct Answer {
  std::shared_ptr<Server> server;
  absl::StatusOr<v1::SessionResponse> reply;
};

// The nodes that a client was given, and those that its DNS names stand for now. Thread-safe.
class Fleet {
 public:
  static absl::StatusOr<std::shared_ptr<Fleet>> Create(const std::vector<std::string>& addresses,
                                                       ClientOptions options);
  explicit Fleet(std::shared_ptr<Server> only)
      : fixed_(true), nodes_{only}, home_(std::move(only)) {}

  // Whether it is one node for good.
  bool fixed() const { return fixed_; }
  std::vector<std::shared_ptr<Server>> nodes() ABSL_LOCKS_EXCLUDED(mutex_);
  // Those too that have left their names, and still hold something of this client's.
  std::vector<std::shared_ptr<Server>> known() ABSL_LOCKS_EXCLUDED(mutex_);
  // The node for what has no sequence. Another takes its place once it is lost.
  std::shared_ptr<Server> home() ABSL_LOCKS_EXCLUDED(mutex_);
  // This fleet's own client of that node, if it has one.
  std::shared_ptr<Server> Prefer(const std::shared_ptr<Server>& server) ABSL_LOCKS_EXCLUDED(mutex_);

  // Sends it to all nodes at once, and retries only while none can be reached. Never empty.
  std::vector<Answer> AskAll(const v1::SessionRequest& request, Effort effort = Effort::kOnce);
  // Only the replies, of which there is at least one. A node may be lost, or lack what is asked
  // for.
  absl::StatusOr<std::vector<Answer>> AskAny(const v1::SessionRequest& request,
                                             Effort effort = Effort::kOnce);
  // The same, but that every node must succeed.
  absl::StatusOr<std::vector<Answer>> AskEach(const v1::SessionRequest& request);

  void Close() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  using Clock = std::chrono::steady_clock;

  struct Source {
    std::vector<std::string> addresses;
    std::optional<HostPort> name;  // That they are looked up from.
    bool bypasses_proxy = false;
  };

  Fleet(std::vector<Source> sources, ClientOptions options, Credentials credentials);

  void Update() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<Answer> AskOnce(const v1::SessionRequest& request, Effort effort);

  const bool fixed_;
  const ClientOptions options_;
  const Credentials credentials_;

  absl::Mutex mutex_;
  std::vector<Source> sources_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point stale_at_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Server>> nodes_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Server> home_ ABSL_GUARDED_BY(mutex_);
  // A node that has left its name lives on for as long as its sequences do.
  std::map<std::string, std::weak_ptr<Server>> known_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace winnow::client
