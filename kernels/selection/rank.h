#pragma once

#include <cstdint>
#include <type_traits>

namespace winnow {

// An unsigned integer that orders as top-k does: by value, with -0 equal to +0 and NaN lowest.
template <typename Real>
constexpr auto RankOf(Real value) {
  using Rank = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  constexpr Rank kSign = Rank{1} << (8 * sizeof(Rank) - 1);
  const auto bits = __builtin_bit_cast(Rank, value);
  const Rank ordered = value < 0 ? ~bits : bits | kSign;
  return __builtin_isnan(value) ? Rank{0} : ordered;
}

}  // namespace winnow
