// The sizes of what a page holds. Device code can use all of it too.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "winnow/dtype.h"
#include "winnow/representation.h"

#ifdef __CUDACC__
#define WINNOW_ANYWHERE __host__ __device__
#else
#define WINNOW_ANYWHERE
#endif

namespace winnow {

// A location in the memory of the device that runs the kernels.
using Address = std::byte*;

template <typename T>
constexpr T CeilDiv(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T RoundUp(T value, std::type_identity_t<T> multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// The integers from `begin` up to, but not including, `end`.
struct Range {
  int begin = 0;
  int end = 0;

  constexpr int size() const { return end - begin; }
  constexpr bool contains(int i) const { return begin <= i && i < end; }
  // The pieces of `width` elements that overlap this range.
  constexpr Range pieces(int width) const { return {begin / width, CeilDiv(end, width)}; }
  // The part of this range that lies in one such piece.
  constexpr Range within(int piece, int width) const {
    return {std::max(begin, piece * width), std::min(end, (piece + 1) * width)};
  }
};

inline constexpr int kMaxHeadDim = 576;
inline constexpr int kMaxValueDim = 512;
inline constexpr int kMaxBlockSize = 128;
inline constexpr int kMaxQueryHeads = 1024;
// Of one layer of one sequence.
inline constexpr int kMaxTokens = 1 << 26;

// Keys that are sketched together, around one mean.
inline constexpr int kGroupShift = 6;
inline constexpr int kGroupTokens = 1 << kGroupShift;
// Tokens that are scored together. They lie in many pages.
inline constexpr int kSpanTokens = 1024;

// The sketch of one head of one group, as four arrays.
struct SketchLayout {
  // What one unit of the 8-bit codes is worth.
  struct Steps {
    float mean;
    float magnitude;
  };

  int words;  // 32-bit words of signs per key. Channels past head_dim are zero.

  // uint32 [keys / 4][words][4], at offset 0: 16 bytes hold the same word of four keys.
  constexpr int sign_index(int key, int word) const {
    return ((key / 4) * words + word) * 4 + key % 4;
  }
  // uint8 [keys]
  constexpr int magnitudes_offset() const { return kGroupTokens * words * 4; }
  // int8 [32 * words]
  constexpr int mean_offset() const { return magnitudes_offset() + kGroupTokens; }
  constexpr int steps_offset() const { return mean_offset() + 32 * words; }
  WINNOW_ANYWHERE Steps steps(const std::byte* sketch) const {
    return *reinterpret_cast<const Steps*>(sketch + steps_offset());
  }
  WINNOW_ANYWHERE float magnitude(const std::byte* sketch, int key) const {
    return steps(sketch).magnitude * static_cast<float>(sketch[magnitudes_offset() + key]);
  }

  constexpr int used_bytes() const { return steps_offset() + int{sizeof(Steps)}; }
  constexpr int bytes() const { return RoundUp(used_bytes(), 16); }
};

struct Geometry {
  DType dtype = DType::kFloat32;
  Representation representation = Representation::kSketch;
  bool value_in_key = false;
  bool fp8 = false;  // See fp8.h.
  int kv_heads = 0;
  int head_dim = 0;
  int value_dim = 0;
  int block_size = 0;   // Tokens that are selected together: 16, 32, 64 or 128.
  int page_tokens = 0;  // A multiple of kGroupTokens and of block_size.

  bool operator==(const Geometry&) const = default;

  // One token of one head, outside a page.
  constexpr int key_bytes() const { return head_dim * SizeOf(dtype); }
  constexpr int value_bytes() const { return value_dim * SizeOf(dtype); }
  constexpr int separate_value_bytes() const { return value_in_key ? 0 : value_bytes(); }

  // And inside one, where it is a row or two, and with FP8 a scale for each.
  constexpr int stored_bytes(int channels) const { return channels * (fp8 ? 1 : SizeOf(dtype)); }
  constexpr int token_rows() const { return value_in_key ? 1 : 2; }
  constexpr int token_channels() const { return head_dim + (value_in_key ? 0 : value_dim); }
  constexpr int scale_bytes() const { return fp8 ? token_rows() * int{sizeof(float)} : 0; }
  constexpr int token_bytes() const { return stored_bytes(token_channels()) + scale_bytes(); }

  constexpr int block_bytes() const { return block_size * token_bytes(); }
  // log2(block_size)
  constexpr int block_shift() const {
    return 4 + (block_size >= 32) + (block_size >= 64) + (block_size >= 128);
  }

  // The spans that hold these blocks.
  constexpr Range SpansOf(Range blocks) const {
    return blocks.size() > 0 ? blocks.pieces(kSpanTokens >> block_shift()) : Range{};
  }

  // Keys are represented a *unit* at a time: a group for `sketch`; a block for `mean` (one row) and
  // for `min_max` (the minima, then the maxima).
  constexpr bool sketched() const { return representation == Representation::kSketch; }
  constexpr SketchLayout sketch() const { return {CeilDiv(head_dim, 32)}; }
  constexpr int unit_tokens() const { return sketched() ? kGroupTokens : block_size; }
  constexpr int unit_shift() const { return sketched() ? kGroupShift : block_shift(); }
  constexpr int page_units() const { return page_tokens / unit_tokens(); }
  constexpr Range UnitsCompletedBy(Range positions) const {
    return {positions.begin / unit_tokens(), positions.end / unit_tokens()};
  }
  // Of one head.
  constexpr int unit_bytes() const {
    if (sketched()) return sketch().bytes();
    return key_bytes() * (representation == Representation::kMinMax ? 2 : 1);
  }
  // Tokens are appended a *piece* at a time, which is whole units in one page.
  constexpr int piece_tokens() const { return std::max(int{kGroupTokens}, unit_tokens()); }

  // A whole page's keys and values, and its representations.
  constexpr int64_t kv_page_bytes() const {
    return int64_t{kv_heads} * page_tokens * token_bytes();
  }
  constexpr int64_t representation_page_bytes() const {
    return int64_t{kv_heads} * page_units() * unit_bytes();
  }
};

}  // namespace winnow
