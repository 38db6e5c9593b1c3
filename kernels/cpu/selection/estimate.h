// Estimates logits from sketches, and priorities from those. The loops are compiled for several
// instruction sets.
#pragma once

#include <array>
#include <span>

#include "kernels/cpu/primitives/rows.h"
#include "kernels/descriptor.h"

namespace winnow::cpu {

// A number for each key of a group.
using GroupValues = std::array<float, kGroupTokens>;

// How q.k becomes a logit.
struct Logits {
  float scale;
  float soft_cap;

  float Capped(float logit) const {
    return soft_cap > 0 ? soft_cap * std::tanh(logit / soft_cap) : logit;
  }
  float operator()(float product) const { return Capped(scale * product); }
};

// One query head, ready to meet sketches.
//
// The product of its codes and a key's signs is looked up four signs at a time, for 16 keys
// with one instruction. The idea is that of PQ Fast Scan (André and others, 2015), which RaBitQ
// uses too.
struct SketchQuery {
  // Signs come in words of 32, and vectors take two words.
  static constexpr int kWords = RoundUp(kMaxSignWords, 2);
  // For each value of four signs, the sum of the sizes of the codes that have the same signs.
  using Table = std::array<uint8_t, 16>;

  // `scales` are its KV head's.
  SketchQuery(const Geometry& g, const std::byte* row, ChannelScales scales, Logits logits);

  Logits logits;
  Channels q{};    // Over the channel scales.
  float loudness;  // scale² |q|², likewise.
  float code_step = 0;
  int offset = 0;  // The product of codes and signs is twice the tables' sum, plus this.
  std::array<std::array<Table, kWords>, 8> tables{};  // By the signs' place in their word.
};

// Each head's logits for the keys of one group.
void EstimateLogits(SketchLayout layout, const std::byte* sketch,
                    std::span<const SketchQuery> heads, GroupValues* logits);

// Those keys' priorities, given each head's log Z and the position of the first. Returns a bit for
// each, which is set if it is at least `least`.
uint64_t Prioritize(std::span<const GroupValues> logits, const float* log_totals, Lots lots,
                    int position, float least, GroupValues& priorities);

}  // namespace winnow::cpu
