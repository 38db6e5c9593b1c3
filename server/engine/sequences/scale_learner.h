// Finds a layer's channel scales from a sample of its traffic. See docs/selection.md.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/descriptor.h"
#include "kernels/selection/channel_spreads.h"

namespace winnow {

class ScaleLearner {
 public:
  explicit ScaleLearner(const Geometry& g) : g_(g), spreads_(g.kv_heads, g.head_dim) {}

  // These take an item's rows, in host memory. `sequence` is only compared with others.
  void SeeKeys(const void* sequence, Range positions, const std::byte* rows);
  void SeeQueries(int tokens, int q_heads, const std::byte* rows);

  // New scales, if those in use are far off. Empty ones are all ones.
  std::optional<std::vector<float>> Review(std::span<const float> in_use);

 private:
  // A key's spread is taken from another of its sequence, a little earlier. Single tokens arrive
  // too far apart for that, so one is kept until its partner comes.
  struct KeptKey {
    const void* sequence = nullptr;
    int position = 0;
    int passed_over = 0;  // How many writes to other sequences have come since.
    std::vector<std::byte> row;
  };

  void AddKey(const std::byte* row, const std::byte* earlier);

  Geometry g_;
  ChannelSpreads spreads_;
  KeptKey kept_;
  int64_t queries_seen_ = 0;
  int unreviewed_ = 0;  // Rows that have been added.
};

}  // namespace winnow
