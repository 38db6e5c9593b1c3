// Operations on whole tensors, in the back end's memory. Indices are known to be in range, and
// tensors are aligned to 16 bytes. Arithmetic is in float32, or in float64 for tensors of it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <variant>

#include "kernels/operators/pattern.h"
#include "winnow/dtype.h"

namespace winnow {

// The units of an operation that one launch does, so that it can be run in slices. Never empty.
struct Part {
  static constexpr int64_t kMost = 1 << 24;

  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
};

// The dtype in which arithmetic on another is done.
constexpr DType WideOf(DType dtype) { return std::max(dtype, DType::kFloat32); }

// Numbers whose dtype need not be that of the other operands.
struct Values {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

struct CopyParams {
  const void* from;  // Null for zeros.
  void* to;
  int64_t bytes;
};

struct BlockMeansParams {
  DType dtype;
  const void* keys;  // [pages, block_size, width]
  const int* table;  // [blocks]
  void* means;       // [blocks, width]
  int64_t blocks;
  int64_t block_size;
  int64_t width;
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
  int first_result;
  int results;  // Where they end.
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

// products[entry] = a[row] . b[column], for the pattern's pairs.
struct SddmmParams {
  Part rows;
  Pattern pattern;
  DType dtype;
  const void* a;  // [rows, dim]
  const void* b;  // [columns, dim]
  Values products;
  int dim;
  // If above 0, the pattern has pairs, each row has this many or none, and starts at a multiple of
  // it.
  int picks = 0;
  bool one_a = false;  // `a` is one row, which all rows use. Not with `picks`.
};

// y[row] = factors[row] * sum of weights[entry] * x[column]. A weight of zero hides even a NaN, and
// an empty row is zero whatever its factor.
struct SpmmParams {
  Part rows;
  Pattern pattern;
  DType dtype;
  Values weights;  // Null for ones.
  Values factors;  // [rows], or null for ones.
  const void* x;   // [columns, dim]
  Values y;        // [rows, dim]
  int dim;
};

// y = softmax(scale * q k') v over the pattern's pairs, with nothing stored per pair.
struct SparseAttentionParams {
  static constexpr int kTileRows = 64;

  Part rows;
  Pattern pattern;
  Masks masks;
  DType dtype;
  const void* q;  // [rows, dim]
  const void* k;  // [columns, dim]
  const void* v;  // [columns, value_dim]
  void* y;        // [rows, value_dim]
  int dim;
  int value_dim;
  double scale;
  // The share of all pairs that the pattern has, if every row's columns rise. Otherwise 0.
  double sorted_density = 0;
  bool tiled = false;  // Whether each kTileRows rows of a matrix have the same columns.

  // Other shapes take the three steps one by one.
  static constexpr bool Suits(DType dtype, int64_t dim, int64_t value_dim) {
    const int size = SizeOf(dtype);
    return dim * size % 16 == 0 && value_dim * size % 16 == 0 && value_dim * size <= 512;
  }
};

// The rows that a softmax runs over: a pattern's, or else those of dense matrices.
struct SoftmaxRows {
  Part part;
  Pattern pattern;
  int width;  // With a pattern, the mean.
  int64_t height = 1;
  bool causal = false;
  bool log = false;

  constexpr bool dense() const { return pattern.rows == nullptr; }
  constexpr int64_t first(int64_t row) const {
    return dense() ? row * width : pattern.rows[row].first_entry;
  }
  constexpr int length(int64_t row) const { return dense() ? width : pattern.rows[row].count; }
  // How many of those are not masked by `causal`.
  constexpr int visible(int64_t row) const {
    if (!causal) return length(row);
    // A GPU divides 32-bit numbers several times faster.
    const bool small = (row | height) >> 32 == 0;
    const int64_t within = small ? uint32_t(row) % uint32_t(height) : row % height;
    return static_cast<int>(std::min<int64_t>(within + 1, width));
  }
};

// y = softmax(scale * x + bias). What is masked, or -inf, gives 0, or -inf for the log.
struct SoftmaxParams {
  SoftmaxRows rows;
  Values x;
  Values y;     // May be x.
  Values bias;  // [bias_rows, width], repeated down the rows. May be null.
  int64_t bias_rows = 1;
  double scale = 1;
  Masks masks;  // Only with a pattern.
};

// The gradient of x, from y and the gradient of y. It is zero where y was masked.
struct SoftmaxBackwardParams {
  SoftmaxRows rows;
  DType dtype;
  const void* y;
  const void* grad_y;
  void* grad_x;  // May be grad_y.
  double scale = 1;
};

// y = x M', where M is block-sparse. The pattern's rows are lines of M's blocks, and its entries
// are slots.
struct BlockMatmulParams {
  static constexpr int kTileRows = 256;

  Part tiles;  // A tile is kTileRows rows of x against one line. Lines count fastest.
  Pattern pattern;
  DType dtype;
  const void* x;       // [rows, inputs]
  const void* blocks;  // [slots, block_outputs, block_inputs], or if `flipped` the other way round.
  void* y;             // [rows, lines * block_outputs]
  int64_t rows;
  int inputs;
  int lines;
  int block_inputs;
  int block_outputs;
  bool flipped;

  constexpr int outputs() const { return lines * block_outputs; }
};

// blocks[slot] = that block of a' b.
struct SampledProductParams {
  Part slots;
  const int* positions;  // [slots, 2]: a row and a column, in blocks.
  DType dtype;
  const void* a;  // [rows, height]
  const void* b;  // [rows, width]
  void* blocks;   // [slots, block_height, block_width]
  int64_t rows;
  int height;
  int width;
  int block_height;
  int block_width;
};

// One stage of clustering. See cluster.h.
struct ClusterParams {
  enum class Stage : uint8_t { kHash, kSeed, kAssign, kUpdate };

  Stage stage;
  Part units;            // Rows to hash or assign, or else clusters, of all matrices.
  Values q;              // [matrices, rows, dim]
  const double* planes;  // [bits, dim]
  const int* lengths;    // [matrices]
  uint64_t* hashes;      // [matrices, rows]
  uint64_t* centroids;   // [matrices, clusters]
  int* groups;           // [matrices, rows]
  // Assigning adds to these two.
  int* counts;  // [matrices, clusters]
  int* ones;    // [matrices, clusters, bits]
  int rows;
  int dim;
  int clusters;
  int bits;
};

using Operation = std::variant<CopyParams, BlockMeansParams, TopKParams, SddmmParams, SpmmParams,
                               SparseAttentionParams, SoftmaxParams, SoftmaxBackwardParams,
                               BlockMatmulParams, SampledProductParams, ClusterParams>;

}  // namespace winnow
