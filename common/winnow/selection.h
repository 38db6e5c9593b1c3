#pragma once

#include <cstdint>
#include <optional>

namespace winnow {

// What a query reads. At most one of budget, ratio and dense may be set. See docs/selection.md.
struct Selection {
  // Numbered as in proto/winnow/v1/attention.proto.
  // NOLINTNEXTLINE(performance-enum-size): a request may hold any int32, which must not wrap.
  enum class Method : int32_t {
    kSample = 1,  // Draw single tokens, and weight them.
    kBlocks,      // Take the best blocks.
  };

  std::optional<int64_t> budget;  // In tokens.
  std::optional<double> ratio;    // Of the context.
  std::optional<int64_t> sinks;
  std::optional<int64_t> recent;
  bool shared = false;
  bool dense = false;
  // Stop short of the budget at this estimated share of each head's attention.
  std::optional<double> mass;
  std::optional<Method> method;        // By default it samples, unless the call needs blocks.
  std::optional<double> prefill_mass;  // In place of all the others. See Prefill.
};

inline constexpr Selection kDense = {.dense = true};

// Sparse attention for the tokens of a prompt. See docs/prefill.md.
struct Prefill {
  // Queries that see no more than this read it all, since choosing would save next to nothing.
  static constexpr int kExactTokens = 4096;

  double mass = 0.98;  // The share of the attention to keep.

  // NOLINTNEXTLINE(google-explicit-constructor): a server takes it as a selection.
  operator Selection() const { return {.prefill_mass = mass}; }
};

}  // namespace winnow
