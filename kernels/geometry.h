// How a cache lays out its pages. Device code can use all of it too.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "winnow/dtype.h"

#ifdef __CUDACC__
#define WINNOW_ANYWHERE __host__ __device__
#else
#define WINNOW_ANYWHERE
#endif

namespace winnow {

// A location in the back end's memory. Page tables are arrays of these.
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
};

// Numbered as in proto/winnow/v1/cache.proto.
enum class Representation : uint8_t { kSketch = 1, kMean, kMinMax };

inline constexpr int kMaxHeadDim = 576;
inline constexpr int kMaxValueDim = 512;
inline constexpr int kMaxBlockSize = 128;
inline constexpr int kMaxQueryHeads = 1024;

// Tokens that a representation page covers.
inline constexpr int kSpanTokens = 1024;
// Keys that are sketched together, around one mean.
inline constexpr int kGroupTokens = 64;

// One head's sketches in a representation page, as four arrays.
struct SketchLayout {
  static constexpr int kGroups = kSpanTokens / kGroupTokens;

  // What one unit of a group's 8-bit codes is worth.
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
  constexpr int magnitudes_offset() const { return kSpanTokens * words * 4; }
  // int8 [groups][32 * words]
  constexpr int mean_offset(int group) const {
    return magnitudes_offset() + kSpanTokens + group * 32 * words;
  }
  // Steps [groups]
  constexpr int steps_offset() const { return mean_offset(kGroups); }
  constexpr int bytes() const { return steps_offset() + kGroups * int{sizeof(Steps)}; }
};

// A key or a value in a page.
struct StoredRow {
  Address data;
  float* scale;  // Null unless `data` holds FP8 codes.
  int dim;
};

struct Geometry {
  DType dtype = DType::kFloat32;
  Representation representation = Representation::kSketch;
  bool value_in_key = false;
  bool fp8 = false;  // See fp8.h.
  int kv_heads = 0;
  int head_dim = 0;
  int value_dim = 0;
  int block_size = 0;  // 16, 32, 64 or 128.

  bool operator==(const Geometry&) const = default;

  // One token of one head, outside the cache.
  constexpr int key_bytes() const { return head_dim * SizeOf(dtype); }
  constexpr int value_bytes() const { return value_dim * SizeOf(dtype); }
  constexpr int separate_value_bytes() const { return value_in_key ? 0 : value_bytes(); }

  // And inside it.
  constexpr int stored_bytes(int channels) const { return channels * (fp8 ? 1 : SizeOf(dtype)); }
  constexpr int token_rows() const { return value_in_key ? 1 : 2; }
  constexpr int token_channels() const { return head_dim + (value_in_key ? 0 : value_dim); }
  constexpr int token_bytes() const {
    return stored_bytes(token_channels()) + (fp8 ? token_rows() * int{sizeof(float)} : 0);
  }

  // log2(block_size)
  constexpr int block_shift() const {
    return 4 + (block_size >= 32) + (block_size >= 64) + (block_size >= 128);
  }

  // A KV page holds one block of one layer. Each head's part has its keys, then its values, then
  // with FP8 each token's scales.
  constexpr int block_bytes() const { return block_size * token_bytes(); }
  constexpr int page_bytes() const { return kv_heads * block_bytes(); }
  constexpr int head_offset(int head) const { return head * block_bytes(); }
  constexpr Address block(const Address* pages, int head, int token) const {
    return pages[token >> block_shift()] + head_offset(head);
  }
  constexpr int key_offset(int token) const {
    return (token & (block_size - 1)) * stored_bytes(head_dim);
  }
  constexpr int value_offset(int token) const {
    if (value_in_key) return key_offset(token);
    return stored_bytes(block_size * head_dim + (token & (block_size - 1)) * value_dim);
  }
  constexpr int scales_offset(int token) const {
    return block_size * token_channels() +
           (token & (block_size - 1)) * token_rows() * int{sizeof(float)};
  }
  WINNOW_ANYWHERE StoredRow key(Address block, int token) const {
    return {block + key_offset(token), scale(block, token, 0), head_dim};
  }
  WINNOW_ANYWHERE StoredRow value(Address block, int token) const {
    return {block + value_offset(token), scale(block, token, token_rows() - 1), value_dim};
  }
  WINNOW_ANYWHERE float* scale(Address block, int token, int row) const {
    return fp8 ? reinterpret_cast<float*>(block + scales_offset(token)) + row : nullptr;
  }
  // The first of some tokens that lie in one page, up to `most` of them.
  constexpr Range FirstRun(Range tokens, int64_t most) const {
    const int end = std::min(tokens.end, RoundUp(tokens.begin + 1, block_size));
    return {tokens.begin, static_cast<int>(std::min<int64_t>(end, tokens.begin + most))};
  }

  // A representation page holds one span of one layer, head by head. It fills a unit at a time: a
  // group for `sketch`; a block for `mean` (one row) and `min_max` (the minima, then the maxima).
  constexpr bool sketched() const { return representation == Representation::kSketch; }
  constexpr SketchLayout sketch() const { return {CeilDiv(head_dim, 32)}; }
  constexpr int unit_tokens() const { return sketched() ? kGroupTokens : block_size; }
  constexpr int span_units() const { return kSpanTokens / unit_tokens(); }
  constexpr int summary_bytes() const {
    return key_bytes() * (representation == Representation::kMinMax ? 2 : 1);
  }
  constexpr int span_bytes() const {
    return sketched() ? sketch().bytes() : span_units() * summary_bytes();
  }
  constexpr int representation_page_bytes() const { return kv_heads * span_bytes(); }
  constexpr int span_offset(int head) const { return head * span_bytes(); }
  constexpr int summary_offset(int head, int block) const {
    return span_offset(head) + (block % span_units()) * summary_bytes();
  }
};

}  // namespace winnow
