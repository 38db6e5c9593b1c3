#pragma once

#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "transport/connection.h"

namespace winnow::client {

// Renews the leases of the handles that are still referred to, and releases those that are dropped.
// Each has a thread, since a release may wait for work, and a renewal must not. Thread-safe.
class Leases {
 public:
  explicit Leases(Connection& connection);
  ~Leases() { Stop(); }

  // Renews the handle's lease for as long as the holder lives. Returns an earlier holder, if one
  // still does.
  std::shared_ptr<void> Hold(const std::string& handle, std::shared_ptr<void> holder,
                             absl::Duration lease) ABSL_LOCKS_EXCLUDED(mutex_);
  void Forget(const std::string& handle) ABSL_LOCKS_EXCLUDED(mutex_);
  // Has the handle released soon, without waiting for that.
  void Drop(const std::string& handle) ABSL_LOCKS_EXCLUDED(mutex_);
  // Until the server has been asked to release all that was dropped.
  absl::Status AwaitDropped(Effort effort = Effort::kFull) ABSL_LOCKS_EXCLUDED(mutex_);
  // Also closes the connection.
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Entry {
    std::weak_ptr<void> holder;
    absl::Duration lease;
  };

  void KeepRenewing() ABSL_LOCKS_EXCLUDED(mutex_);
  // Waits until a renewal is due, and lists its handles. Returns false once stopped.
  bool AwaitRenewal(v1::RenewSequencesRequest& request) ABSL_LOCKS_EXCLUDED(mutex_);
  void KeepReleasing() ABSL_LOCKS_EXCLUDED(mutex_);

  Connection& connection_;
  absl::Mutex mutex_;
  absl::CondVar due_changed_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  absl::Time due_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  std::vector<std::string> dropped_ ABSL_GUARDED_BY(mutex_);
  // How many handles have ever been dropped, and how many of those dealt with.
  int64_t drops_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t releases_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread renewer_;
  std::jthread releaser_;
};

}  // namespace winnow::client
