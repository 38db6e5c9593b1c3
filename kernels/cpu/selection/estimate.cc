#include "kernels/cpu/selection/estimate.h"

#include <algorithm>
#include <cmath>

// Highway compiles the rest of this file once per instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/selection/estimate.cc"
// clang-format off
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "hwy/contrib/math/math-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace winnow::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, 16> kFloats;
constexpr int kWidth = hn::MaxLanes(kFloats);

// For each key of a group, the sum of a head's tables at its signs.
using TableSums = std::array<int16_t, kGroupTokens>;

#if HWY_TARGET == HWY_SCALAR

// Without vectors, there is nothing to rearrange.
class Signs {
 public:
  Signs(SketchLayout layout, const std::byte* sketch)
      : layout_(layout), words_(reinterpret_cast<const uint32_t*>(sketch)) {}

  TableSums LookUp(const SketchQuery& head) const {
    TableSums sums{};
    for (int key = 0; key < kGroupTokens; ++key) {
      for (int four = 0; four < 8 * layout_.words; ++four) {
        const uint32_t signs = words_[layout_.sign_index(key, four / 8)] >> four % 8 * 4 & 15;
        sums[key] = static_cast<int16_t>(sums[key] + head.tables[four % 8][four / 8][signs]);
      }
    }
    return sums;
  }

 private:
  SketchLayout layout_;
  const uint32_t* words_;
};

#else

// A group's signs, four to a byte, so that each 16 bytes hold the same four of 16 keys.
class Signs {
 public:
  // With an odd number of words it reads one more, whose tables are zero.
  Signs(SketchLayout layout, const std::byte* sketch) : steps_(CeilDiv(layout.words, kStepWords)) {
    alignas(16) constexpr uint8_t kByPlace[] = {0, 4, 8,  12, 1, 5, 9,  13,
                                                2, 6, 10, 14, 3, 7, 11, 15};
    constexpr hn::Repartition<uint32_t, Bytes> kFours;
    constexpr hn::Repartition<uint64_t, Bytes> kEights;
    for (int step = 0; step < steps_; ++step) {
      for (int part = 0; part < kParts; ++part) {
        const auto load = [&](int key) HWY_ATTR {
          const auto* words = reinterpret_cast<const uint32_t*>(sketch) +
                              layout.sign_index(16 * part + key, kStepWords * step);
          const Vector bytes = hn::BitCast(Bytes(), hn::LoadU(kFours, words));
          return hn::BitCast(kFours,
                             hn::TableLookupBytes(bytes, hn::LoadDup128(Bytes(), kByPlace)));
        };
        const auto keep = [&](int byte, auto signs) HWY_ATTR {
          const Vector both = hn::BitCast(Bytes(), signs);
          signs_[step][2 * byte][part] = both & hn::Set(Bytes(), 15);
          signs_[step][2 * byte + 1][part] = hn::ShiftRight<4>(both);
        };
        const auto join = [&](int byte, auto first, auto second) HWY_ATTR {
          const auto a = hn::BitCast(kEights, first);
          const auto b = hn::BitCast(kEights, second);
          keep(byte, hn::InterleaveLower(kEights, a, b));
          keep(byte + 1, hn::InterleaveUpper(kEights, a, b));
        };
        const auto a = load(0);
        const auto b = load(4);
        const auto c = load(8);
        const auto d = load(12);
        join(0, hn::InterleaveLower(kFours, a, b), hn::InterleaveLower(kFours, c, d));
        join(2, hn::InterleaveUpper(kFours, a, b), hn::InterleaveUpper(kFours, c, d));
      }
    }
  }

  TableSums LookUp(const SketchQuery& head) const {
    constexpr hn::Repartition<int16_t, Bytes> kWide;
    const Vector zero = hn::Zero(Bytes());
    // A vector has the sums of eight keys, once for each word of a step.
    hn::Vec<decltype(kWide)> eights[2 * kParts];
    for (auto& eight : eights) eight = hn::Zero(kWide);
    for (int step = 0; step < steps_; ++step) {
      static_assert(32 * kQueryLimit < 256, "a word's sum fits in a byte");
      Vector sums[kParts] = {zero, zero, zero, zero};
      for (int place = 0; place < 8; ++place) {
        const Vector table = hn::LoadU(
            Bytes(), reinterpret_cast<const uint8_t*>(&head.tables[place][kStepWords * step]));
        for (int part = 0; part < kParts; ++part) {
          sums[part] += hn::TableLookupBytes(table, signs_[step][place][part]);
        }
      }
      for (int part = 0; part < kParts; ++part) {
        eights[2 * part] += hn::BitCast(kWide, hn::InterleaveLower(Bytes(), sums[part], zero));
        eights[2 * part + 1] += hn::BitCast(kWide, hn::InterleaveUpper(Bytes(), sums[part], zero));
      }
    }

    TableSums sums;
    for (int i = 0; i < 2 * kParts; ++i) {
      constexpr hn::Full128<int16_t> kEight;
      std::array<int16_t, 16> words{};
      hn::StoreU(eights[i], kWide, words.data());
      hn::StoreU(hn::LoadU(kEight, words.data()) + hn::LoadU(kEight, &words[8]), kEight,
                 &sums[8 * i]);
    }
    return sums;
  }

 private:
  using Bytes = hn::CappedTag<uint8_t, 32>;
  using Vector = hn::Vec<Bytes>;
  static constexpr int kStepWords = hn::MaxLanes(Bytes()) / 16;
  static constexpr int kParts = kGroupTokens / 16;

  int steps_;
  Vector signs_[SketchQuery::kWords / kStepWords][8][kParts];
};

#endif

template <typename T>
HWY_INLINE auto AsFloats(const T* values) {
  constexpr hn::RebindToSigned<decltype(kFloats)> kInts;
  const auto narrow = hn::LoadU(hn::Rebind<T, decltype(kFloats)>(), values);
  return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, narrow));
}

void EstimateLogits(SketchLayout layout, const std::byte* sketch,
                    std::span<const SketchQuery> heads, GroupValues* logits) {
  const Signs signs(layout, sketch);
  const SketchLayout::Steps steps = layout.steps(sketch);
  Channels mean;
  for (int c = 0; c < 32 * layout.words; c += kWidth) {
    const auto* codes = reinterpret_cast<const int8_t*>(sketch + layout.mean_offset());
    hn::StoreU(AsFloats(codes + c), kFloats, &mean[c]);
  }
  const auto* magnitudes = reinterpret_cast<const uint8_t*>(sketch + layout.magnitudes_offset());

  for (const SketchQuery& head : heads) {
    auto even = hn::Zero(kFloats);
    auto odd = hn::Zero(kFloats);
    for (int c = 0; c < 32 * layout.words; c += 2 * kWidth) {
      even = hn::MulAdd(hn::LoadU(kFloats, &head.q[c]), hn::LoadU(kFloats, &mean[c]), even);
      odd = hn::MulAdd(hn::LoadU(kFloats, &head.q[c + kWidth]),
                       hn::LoadU(kFloats, &mean[c + kWidth]), odd);
    }
    const auto base =
        hn::SumOfLanes(kFloats, even + odd) * hn::Set(kFloats, head.logits.scale * steps.mean);
    const auto slope = hn::Set(kFloats, head.logits.scale * head.code_step * steps.magnitude);
    const auto offset = hn::Set(kFloats, static_cast<float>(head.offset));
    const TableSums sums = signs.LookUp(head);
    GroupValues& own = *logits++;
    for (int key = 0; key < kGroupTokens; key += kWidth) {
      const auto product = hn::MulAdd(AsFloats(&sums[key]), hn::Set(kFloats, 2), offset);
      hn::StoreU(hn::MulAdd(product * AsFloats(magnitudes + key), slope, base), kFloats, &own[key]);
    }
    if (head.logits.soft_cap == 0) continue;
    for (float& logit : own) logit = head.logits.Capped(logit);
  }
}

// 2 to the power of x, from -126 to 0, within 8e-5: the best cubic for the fraction.
template <typename Floats>
HWY_INLINE Floats Exp2(Floats x) {
  constexpr hn::RebindToSigned<decltype(kFloats)> kInts;
  const auto whole = hn::NearestInt(x);
  const Floats rest = x - hn::ConvertTo(kFloats, whole);
  Floats series = hn::Set(kFloats, 0.05517166F);
  for (const float term : {0.24261113F, 0.69326097F, 0.99992806F}) {
    series = hn::MulAdd(series, rest, hn::Set(kFloats, term));
  }
  return hn::BitCast(kFloats, hn::BitCast(kInts, series) + hn::ShiftLeft<23>(whole));
}

uint64_t Prioritize(std::span<const GroupValues> logits, const float* log_totals, Lots lots,
                    int position, float least, GroupValues& priorities) {
  GroupValues own_lots;
  for (int key = 0; key < kGroupTokens; key += 4) {
    std::ranges::copy(lots.FourFrom(position + key), &own_lots[key]);
  }
  // Below this, a share is less than kLeastShare however many heads there are.
  const auto lowest = hn::Set(kFloats, -120.0F);
  uint64_t passing = 0;
  for (int key = 0; key < kGroupTokens; key += kWidth) {
    auto share = hn::Zero(kFloats);
    for (size_t head = 0; head < logits.size(); ++head) {
      const auto x = (hn::LoadU(kFloats, &logits[head][key]) - hn::Set(kFloats, log_totals[head])) *
                     hn::Set(kFloats, std::numbers::log2e_v<float>);
      // NaN counts for all that it can, so that such a key is read.
      share += Exp2(hn::IfThenElseZero(x < hn::Zero(kFloats), hn::Max(x, lowest)));
    }
    const auto priority =
        hn::Max(share, hn::Set(kFloats, kLeastShare)) / hn::LoadU(kFloats, &own_lots[key]);
    hn::StoreU(priority, kFloats, &priorities[key]);
    uint64_t bits = 0;
    hn::StoreMaskBits(kFloats, priority >= hn::Set(kFloats, least),
                      reinterpret_cast<uint8_t*>(&bits));
    passing |= bits << key;
  }
  return passing;
}

}  // namespace
}  // namespace winnow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace winnow::cpu {

SketchQuery::SketchQuery(const Geometry& g, const std::byte* row, ChannelScales scales,
                         Logits logits)
    : logits(logits) {
  Widen(row, g.head_dim, g.dtype, q.data());
  for (int c = 0; c < g.head_dim; ++c) q[c] /= scales[c];
  loudness = logits.scale * logits.scale * Dot(q.data(), q.data(), g.head_dim);

  Channels rotated = q;
  Rotate(rotated.data(), g.head_dim);
  for (const float x : rotated) code_step = std::max(code_step, std::abs(x) / kQueryLimit);
  for (int c = 0; c < g.head_dim; ++c) {
    const int code = Quantize(rotated[c], code_step, kQueryLimit);
    offset -= std::abs(code);
    Table& table = tables[c / 4 % 8][c / 32];
    for (int signs = 0; signs < 16; ++signs) {
      if ((signs >> c % 4 & 1) == int{code > 0}) table[signs] += std::abs(code);
    }
  }
}

HWY_EXPORT(EstimateLogits);
HWY_EXPORT(Prioritize);

void EstimateLogits(SketchLayout layout, const std::byte* sketch,
                    std::span<const SketchQuery> heads, GroupValues* logits) {
  HWY_DYNAMIC_DISPATCH(EstimateLogits)(layout, sketch, heads, logits);
}
uint64_t Prioritize(std::span<const GroupValues> logits, const float* log_totals, Lots lots,
                    int position, float least, GroupValues& priorities) {
  return HWY_DYNAMIC_DISPATCH(Prioritize)(logits, log_totals, lots, position, least, priorities);
}

}  // namespace winnow::cpu
#endif
