#pragma once

#include <cstdint>
#include <vector>

#include "winnow/client.h"

namespace winnow::load {

// What every client sends: random bfloat16 tensors of one shape.
class Workload {
 public:
  // The longest append. Longer contexts take several.
  static constexpr int64_t kMostTokens = 128 << 10;

  Workload(const CacheSpec& spec, int64_t q_heads, int64_t tokens);

  // Another `seed` gives other numbers.
  TensorView q(int64_t tokens, uint64_t seed) const;
  TensorView k(int64_t tokens, uint64_t seed) const;
  std::optional<TensorView> v(int64_t tokens, uint64_t seed) const;

  int64_t token_bytes() const;

 private:
  TensorView View(Shape shape, uint64_t seed) const;

  CacheSpec spec_;
  int64_t q_heads_;
  std::vector<uint16_t> numbers_;
};

}  // namespace winnow::load
