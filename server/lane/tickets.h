#pragma once

#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/options.h"

namespace winnow {

// Who may open a lane. A ticket holds a place from its issue until it expires, or its lane closes.
// Thread-safe.
class LaneTickets {
 public:
  static constexpr std::chrono::seconds kLifetime{10};

  LaneTickets(const EngineOptions& options, int places) : options_(options), places_(places) {}

  absl::StatusOr<std::string> Issue(const CallOptions& caller) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns its caller, once.
  std::optional<CallOptions> Redeem(const std::string& ticket) ABSL_LOCKS_EXCLUDED(mutex_);
  // For each that was redeemed.
  void Close() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Issued {
    CallOptions caller;
    Clock::time_point expiry;
  };

  void Expire() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const EngineOptions& options_;
  const int places_;
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, Issued> issued_ ABSL_GUARDED_BY(mutex_);
  int open_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace winnow
