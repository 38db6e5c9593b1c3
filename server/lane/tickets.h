#pragma once

#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "server/session_table.h"

namespace winnow {

// Who may open a lane. A ticket holds a place from its issue until it expires. Thread-safe.
class LaneTickets {
 public:
  static constexpr std::chrono::seconds kLifetime{10};

  struct Holder {
    CallOptions caller;
    std::unique_ptr<SessionTable::Place> place;
    Clock::time_point expiry;
  };

  LaneTickets(const EngineOptions& options, SessionTable& lanes)
      : options_(options), lanes_(lanes) {}

  absl::StatusOr<std::string> Issue(const CallOptions& caller) ABSL_LOCKS_EXCLUDED(mutex_);
  // Once.
  std::optional<Holder> Redeem(const std::string& ticket) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void Expire() ABSL_LOCKS_EXCLUDED(mutex_);

  const EngineOptions& options_;
  SessionTable& lanes_;
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, Holder> issued_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow
