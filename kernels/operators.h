// Operations on whole tensors, in the back end's memory. Indices are known to be in range.
#pragma once

#include <algorithm>
#include <cstdint>

#include "winnow/dtype.h"

namespace winnow {

struct BlockMeansParams {
  DType dtype;
  const void* keys;  // [pages, block_size, width]
  const int* table;  // [blocks]
  void* means;       // [blocks, width]
  int64_t blocks;
  int64_t block_size;
  int64_t width;
};

struct SparseDotProductParams {
  DType dtype;
  const void* q;       // [batch, queries, dim]
  const void* k;       // [batch, keys, dim]
  const int* indices;  // [batch, queries, picks]
  void* products;      // [batch, queries, picks]
  int64_t batch;
  int64_t queries;
  int64_t keys;
  int64_t picks;
  int64_t dim;
};

struct TopKParams {
  DType dtype;
  const void* scores;
  const int* offsets;         // [segments + 1], into scores.
  const int* result_offsets;  // [segments + 1]. No segment gets more results than it has scores.
  void* values;               // [results]
  int* indices;               // [results]
  void* scratch;              // scratch_bytes()
  int segments;
  int results;
  int count;    // Of scores.
  int longest;  // Of the segments.
  bool sorted;  // Best first. Otherwise in order of index.

  // Longer segments may be worked on in slices of this length, or a multiple of it.
  static constexpr int kSlice = 8192;

  // Those segments need a counter each, and per score an index and a rank of up to 8 bytes.
  constexpr int slices() const { return longest > kSlice ? (count - 1) / kSlice + 1 : 0; }
  constexpr int64_t survivors() const { return int64_t{slices()} * (kSlice + 8); }

  // The same room serves later to sort the results, as pairs of a rank and an index, out of place.
  constexpr int64_t scratch_bytes() const {
    return std::max(12 * survivors() + 4 * int64_t{slices()},
                    sorted ? int64_t{results} * 24 + int64_t{segments} * 16 + (1 << 16) : 0);
  }
};

}  // namespace winnow
