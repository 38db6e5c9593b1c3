#include "workload.h"

#include <bit>
#include <random>

namespace winnow::load {
namespace {

// A view starts this far into the numbers, at most. Like a front-end's fresh activations, a step's
// tensors are then likely to be in the processor's cache.
constexpr int64_t kSlack = 1 << 16;

}  // namespace

Workload::Workload(const CacheSpec& spec, int64_t q_heads, int64_t tokens)
    : spec_(spec), q_heads_(q_heads), numbers_(tokens * token_bytes() / 2 + kSlack) {
  // Drawing each from the distribution would take seconds.
  std::mt19937_64 random;
  std::normal_distribution<float> normal;
  std::vector<uint16_t> choices(1 << 16);
  for (uint16_t& choice : choices) choice = std::bit_cast<uint32_t>(normal(random)) >> 16;
  uint64_t bits = 0;
  for (size_t i = 0; i < numbers_.size(); ++i, bits >>= 16) {
    if (i % 4 == 0) bits = random();
    numbers_[i] = choices[bits & 0xFFFF];
  }
}

int64_t Workload::token_bytes() const {
  return 2 * spec_.kv_heads * (spec_.head_dim + (spec_.value_in_key ? 0 : *spec_.value_dim));
}

TensorView Workload::View(Shape shape, uint64_t seed) const {
  return {&numbers_[seed * 32 * 769 % kSlack], DType::kBFloat16, std::move(shape)};
}

TensorView Workload::q(int64_t tokens, uint64_t seed) const {
  return View({tokens, q_heads_, spec_.head_dim}, seed + 1);
}

TensorView Workload::k(int64_t tokens, uint64_t seed) const {
  return View({tokens, spec_.kv_heads, spec_.head_dim}, seed);
}

std::optional<TensorView> Workload::v(int64_t tokens, uint64_t seed) const {
  if (spec_.value_in_key) return std::nullopt;
  TensorView view = View({tokens, spec_.kv_heads, *spec_.value_dim}, seed);
  view.data = static_cast<const uint16_t*>(view.data) + tokens * spec_.kv_heads * spec_.head_dim;
  return view;
}

}  // namespace winnow::load
