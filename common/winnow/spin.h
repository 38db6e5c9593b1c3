#pragma once

#include <chrono>
#include <thread>

namespace winnow {

// Waking a thread takes about as long as a small step. So waiters first spin for this long, which
// covers a step, or a front-end's work between two layers.
inline constexpr std::chrono::microseconds kSpin(1000);

// False if that time ran out. Other threads may have the core meanwhile.
template <typename Condition>
bool SpinUntil(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace winnow
