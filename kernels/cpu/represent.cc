// Builds the representations of complete units. See docs/selection.md.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/primitives/element.h"
#include "kernels/cpu/primitives/rows.h"
#include "kernels/cpu/primitives/simd.h"

namespace winnow::cpu {
namespace {

// One head's keys in a unit, times their channel scales.
struct Keys {
  const Geometry& g;
  const PagePool& pool;
  PageTables tables;
  ChannelScales scales;
  int head;
  int unit;

  Address representation() const { return pool.Unit(tables, head, unit); }
  void Load(int i, Channels& key) const {
    Widen(pool.Token(tables, head, unit * g.unit_tokens() + i).key, g.dtype, key.data());
    for (int c = 0; c < g.head_dim; ++c) key[c] = Representable(key[c]) * scales[c];
  }

  template <typename Combine>
  Channels Fold(const Combine& combine) const {
    Channels result{};
    Channels key;
    Load(0, result);
    for (int i = 1; i < g.unit_tokens(); ++i) {
      Load(i, key);
      for (int c = 0; c < g.head_dim; ++c) result[c] = combine(result[c], key[c]);
    }
    return result;
  }

  Channels Mean() const {
    Channels mean = Fold(std::plus());
    for (float& sum : mean) sum /= static_cast<float>(g.unit_tokens());
    return mean;
  }
};

void Summarize(const Keys& keys) {
  const Geometry& g = keys.g;
  Address summary = keys.representation();
  if (g.representation == Representation::kMean) {
    return Narrow(keys.Mean().data(), g.head_dim, g.dtype, summary);
  }
  const Channels low = keys.Fold([](float a, float b) { return std::min(a, b); });
  const Channels high = keys.Fold([](float a, float b) { return std::max(a, b); });
  Narrow(low.data(), g.head_dim, g.dtype, summary);
  Narrow(high.data(), g.head_dim, g.dtype, summary + g.key_bytes());
}

// Stores 8-bit codes against the largest of the values, and returns what one unit of them is worth.
template <typename Code>
float Encode(std::span<const float> values, int limit, Address codes) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  const float step = largest / static_cast<float>(limit);
  std::ranges::transform(values, reinterpret_cast<Code*>(codes),
                         [&](float value) { return Quantize(value, step, limit); });
  return step;
}

void Sketch(const Keys& keys) {
  const Geometry& g = keys.g;
  const SketchLayout layout = g.sketch();
  Address sketch = keys.representation();
  auto& steps = *reinterpret_cast<SketchLayout::Steps*>(sketch + layout.steps_offset());

  // Residuals are taken from the mean as stored, so that its rounding costs nothing.
  Channels mean = keys.Mean();
  Address mean_codes = sketch + layout.mean_offset();
  steps.mean = Encode<int8_t>(std::span(mean).first(32 * layout.words), kMeanLimit, mean_codes);
  for (int c = 0; c < g.head_dim; ++c) {
    mean[c] = steps.mean * static_cast<float>(std::to_integer<int8_t>(mean_codes[c]));
  }

  std::array<float, kGroupTokens> magnitudes;
  Channels residual{};
  Channels directions;
  for (int i = 0; i < kGroupTokens; ++i) {
    keys.Load(i, residual);
    for (int c = 0; c < g.head_dim; ++c) residual[c] -= mean[c];
    Rotate(residual.data(), g.head_dim);
    for (int word = 0; word < layout.words; ++word) {
      uint32_t signs = 0;
      for (int bit = 0; bit < 32; ++bit) signs |= uint32_t{residual[32 * word + bit] > 0} << bit;
      reinterpret_cast<uint32_t*>(sketch)[layout.sign_index(i, word)] = signs;
    }
    for (int c = 0; c < g.head_dim; ++c) directions[c] = std::copysign(1.0F, residual[c]);
    const float norm1 = Dot(residual.data(), directions.data(), g.head_dim);
    magnitudes[i] = norm1 > 0 ? Dot(residual.data(), residual.data(), g.head_dim) / norm1 : 0;
  }
  steps.magnitude =
      Encode<uint8_t>(magnitudes, kMagnitudeLimit, sketch + layout.magnitudes_offset());
}

}  // namespace

void Represent(const PagedBatch& batch, int index, int kv_head) {
  const Geometry& g = batch.geometry();
  const PlannedWrite& write = Find::Write(batch, &PlannedWrite::units_before, index);
  const ChannelScales scales = batch.OperandsOf(write).channel_scales.of(g, kv_head);
  const Keys keys = {g, batch.pool, batch.TablesOf(write), scales, kv_head, write.Unit(g, index)};
  g.sketched() ? Sketch(keys) : Summarize(keys);
}

}  // namespace winnow::cpu
