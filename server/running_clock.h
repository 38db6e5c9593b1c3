#pragma once

#include <algorithm>
#include <atomic>

#include "server/engine/options.h"

namespace winnow {

// A clock that stands still while the process does, as under SIGSTOP or a paused container. Clients
// cannot renew meanwhile, so that time must end no lease, nor make a launch seem hung. Thread-safe.
class RunningClock {
 public:
  static constexpr std::chrono::milliseconds kTickEvery{100};

  Clock::time_point now() const {
    const Clock::time_point ceiling = ceiling_;  // Whoever sees a new one sees the new pause too.
    return std::min(Clock::now() - paused_.load(), ceiling);
  }

  // From one thread.
  void Tick() {
    const Clock::time_point unbounded = Clock::now() - paused_.load();
    const Clock::time_point time = std::min(unbounded, ceiling_.load());
    paused_ = paused_.load() + (unbounded - time);
    ceiling_ = time + kLongestGap;
  }

 private:
  static constexpr std::chrono::milliseconds kLongestGap = 3 * kTickEvery;

  std::atomic<Clock::duration> paused_;
  std::atomic<Clock::time_point> ceiling_ = Clock::now() + kLongestGap;
};

}  // namespace winnow
