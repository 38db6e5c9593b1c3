// Weighing estimates what a selection from sketches leaves unread. This is the arithmetic that the
// back ends share. See docs/selection.md.
#pragma once

#include <cmath>

#include "kernels/page_pool.h"
#include "kernels/selection/sketch.h"

namespace winnow {

// The mean c² of a block's keys.
WINNOW_ANYWHERE inline float MeanSquareMagnitude(const PagePool& pool, PageTables tables,
                                                 int kv_head, int block) {
  const Geometry& g = pool.geometry;
  const SketchLayout layout = g.sketch();
  struct alignas(16) Codes {
    uint8_t values[16];
  };
  float sum = 0;
  for (int key = block * g.block_size; key < (block + 1) * g.block_size; key += 16) {
    const std::byte* sketch = pool.Unit(tables, kv_head, key / kGroupTokens);
    const Codes codes =
        *reinterpret_cast<const Codes*>(sketch + layout.magnitudes_offset() + key % kGroupTokens);
    int squares = 0;
    for (const int code : codes.values) squares += code * code;
    const float step = layout.steps(sketch).magnitude;
    sum += step * step * static_cast<float>(squares);
  }
  return sum / static_cast<float>(g.block_size);
}

// By how much, in logs, noise has inflated the estimated mass of a block that was passed over.
// `spread` is scale² |q|² times the mean c² of its keys.
//
// Noise of variance v inflates a sum of exponentials by v / 2, but selection has taken the blocks
// that gained most, and real attention shows about half of that in the rest. Where v is large a sum
// is its largest term, which gains only in proportion to the deviation.
WINNOW_ANYWHERE inline float Inflation(float spread) {
  const float variance = kNoise * spread;
  return variance <= 16 ? variance / 4 : std::sqrt(variance);
}

// A block's part of a head's attention, as a share of the estimated whole.
struct Weight {
  float if_skipped = 0;
  // Less, since a block that won its place was likely lucky: this takes off all of the v / 2.
  float if_read = 0;

  WINNOW_ANYWHERE static Weight Of(float log_share, float spread) {
    const float inflation = Inflation(spread);
    return {std::exp(log_share - inflation), std::exp(log_share - 2 * inflation)};
  }
  constexpr Weight operator+(Weight other) const {
    return {if_skipped + other.if_skipped, if_read + other.if_read};
  }
};

// One query head's attention, in the same shares.
struct Balance {
  float certain;     // The blocks that are always read, and the sink logit.
  float candidates;  // All of them, if skipped.

  constexpr float skipped(Weight chosen) const {
    return std::max(candidates - chosen.if_skipped, 0.0F);
  }
  constexpr bool Suffices(Weight chosen, float enough) const {
    return (1 - enough) * (certain + chosen.if_read) >= enough * skipped(chosen);
  }
};

}  // namespace winnow
