// Results that the server fills in and the client returns.
#pragma once

#include <cstdint>
#include <optional>

#include "winnow/tensor.h"

namespace winnow {

struct AttentionResult {
  Tensor output;                 // [tokens, q_heads, value_dim]
  Tensor lse;                    // float32 [tokens, q_heads]
  std::optional<Tensor> blocks;  // int32 [tokens, kv_heads, n], ascending, padded with -1.
  int64_t bytes_read = 0;
  int64_t dense_bytes = 0;
  double compute_seconds = 0;
  std::optional<Tensor> mass;     // float32 [tokens, q_heads]: the estimated share that was read.
  int64_t bytes_fetched = 0;      // From host memory.
  std::optional<Tensor> tokens;   // As `blocks`.
  std::optional<Tensor> weights;  // float32, one for each of those.
};

struct Scores {
  Tensor scores;  // float32 [tokens, kv_heads, blocks], or with sampling a priority per token.
  Tensor
      counts;  // int32 [tokens]: how many of the best blocks, or of each stripe's keys, are read.
};

struct KeysAndValues {
  Tensor k;
  std::optional<Tensor> v;
};

// Which tensors are present depends on the cache's representation.
struct Representations {
  int64_t start = 0;
  std::optional<Tensor> means;
  std::optional<Tensor> signs;
  std::optional<Tensor> magnitudes;
  std::optional<Tensor> minima;
  std::optional<Tensor> maxima;
};

// Where a block-sparse matrix has its blocks.
struct BlockIndex {
  Tensor positions;
  Tensor mask;
  Tensor row_offsets;
  Tensor row_pairs;
  Tensor column_offsets;
  Tensor column_pairs;
};

}  // namespace winnow
