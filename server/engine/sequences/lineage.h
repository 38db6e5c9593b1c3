#pragma once

#include <algorithm>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "kernels/geometry.h"

namespace winnow {

// How forks recognise each other on another server: a random mark for each stretch of tokens that
// a sequence had when it was forked. Sequences hold the same tokens as far as their marks agree.
class Lineage {
 public:
  // Whole pages of any cache.
  static constexpr int kStretchTokens = kMaxBlockSize;

  Lineage() = default;
  explicit Lineage(std::span<const uint64_t> marks) : marks_(marks.begin(), marks.end()) {}

  const std::vector<uint64_t>& marks() const { return marks_; }

  // Marks the stretches within this length that have no mark yet.
  void Extend(int length) {
    static thread_local std::mt19937_64 random = [] {
      std::random_device entropy;
      std::seed_seq seed = {entropy(), entropy(), entropy(), entropy()};
      return std::mt19937_64(seed);
    }();
    while (std::ssize(marks_) < length / kStretchTokens) marks_.push_back(random());
  }
  void Truncate(int length) {
    marks_.resize(std::min<size_t>(marks_.size(), length / kStretchTokens));
  }

  // The tokens, within this length, that it has in common with another.
  int CountCommon(std::span<const uint64_t> other, int length) const {
    const auto same = std::ranges::mismatch(marks_, other).in1 - marks_.begin();
    return std::min(static_cast<int>(same), length / kStretchTokens) * kStretchTokens;
  }

 private:
  std::vector<uint64_t> marks_;
};

}  // namespace winnow
