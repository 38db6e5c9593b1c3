// Sparse operators on the caller's own tensors. docs/operators.md has the formulas, and
// proto/winnow/v1/operators.proto the shapes and limits.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "winnow/matrix.h"
#include "winnow/tensor.h"

namespace winnow {

// Which keys each query is paired with: topk, perhaps with groups; or offsets and columns; or a
// pattern that was stored.
struct SparsePattern {
  std::optional<TensorView> topk;
  std::optional<TensorView> groups;
  std::optional<TensorView> offsets;
  std::optional<TensorView> columns;
  Handle handle;
};

struct TopKResult {
  Tensor values;
  Tensor indices;  // int32, into the scores.
  Tensor offsets;  // int32 [segments + 1], into values and indices.
};

struct ClusterOptions {
  int64_t clusters = 0;
  int64_t iterations = 10;
  int64_t bits = 32;
  uint64_t seed = 0;
  std::optional<TensorView> lengths;
};

struct Clusters {
  Tensor groups;
  Tensor counts;
};

struct SoftmaxOptions {
  bool causal = false;
  bool log = false;
};

struct SparseAttentionInputs {
  TensorView q;
  TensorView k;
  TensorView v;
  SparsePattern pattern;
  std::optional<TensorView> key_padding_mask;
  std::optional<TensorView> attn_mask;
};

struct SparseAttentionResult {
  Tensor output;
  std::optional<Tensor> scores;
  std::optional<Tensor> probabilities;
};

// Those of an operator's values, in the order in which it takes them.
using Gradients = std::vector<Tensor>;

// In each Backward, `grad` is the gradient of the operator's result.
class Operators {
 public:
  // The same operators, but that their results stay on the server, to be passed on or read.
  Operators Keeping() const { return {server_, true}; }
  absl::StatusOr<Tensor> Store(const TensorView& tensor) const;
  // Checks and indexes it once, for matrices with this many keys.
  absl::StatusOr<Handle> StorePattern(const SparsePattern& pattern, int64_t keys) const;
  absl::StatusOr<Tensor> Read(const TensorView& stored) const;
  // At once, whatever still refers to it.
  absl::Status Release(const Handle& handle) const;

  absl::StatusOr<Tensor> BlockMeans(const TensorView& keys, const TensorView& block_table) const;
  // `k` holds one value, or one per segment.
  absl::StatusOr<TopKResult> TopK(const TensorView& scores, const TensorView& offsets,
                                  const TensorView& k, bool sorted = true) const;

  absl::StatusOr<Tensor> SparseDotProduct(const TensorView& q, const TensorView& k,
                                          const SparsePattern& pattern) const;
  absl::StatusOr<Tensor> SparseDotProduct(const TensorView& q, const TensorView& k,
                                          const TensorView& topk) const {
    return SparseDotProduct(q, k, SparsePattern{.topk = topk});
  }
  absl::StatusOr<Tensor> ClusteredSparseDotProduct(const TensorView& q, const TensorView& k,
                                                   const TensorView& topk,
                                                   const TensorView& groups) const {
    return SparseDotProduct(q, k, SparsePattern{.topk = topk, .groups = groups});
  }
  absl::StatusOr<Gradients> SparseDotProductBackward(const TensorView& q, const TensorView& k,
                                                     const SparsePattern& pattern,
                                                     const TensorView& grad) const;
  absl::StatusOr<Tensor> SparseWeightedAverage(const TensorView& weights, const TensorView& v,
                                               const SparsePattern& pattern) const;
  absl::StatusOr<Gradients> SparseWeightedAverageBackward(const TensorView& weights,
                                                          const TensorView& v,
                                                          const SparsePattern& pattern,
                                                          const TensorView& grad) const;

  absl::StatusOr<Clusters> ClusterQueries(const TensorView& q, const ClusterOptions& options) const;
  // Each of these two is the other's backward.
  absl::StatusOr<Tensor> Aggregate(const TensorView& x, const TensorView& groups,
                                   const TensorView& factors) const;
  absl::StatusOr<Tensor> Broadcast(const TensorView& y, const TensorView& groups,
                                   const TensorView& factors) const;

  absl::StatusOr<Tensor> Softmax(const TensorView& x, SoftmaxOptions options = {},
                                 const std::optional<TensorView>& mask = {}) const;
  // `y` is Softmax's result.
  absl::StatusOr<Tensor> SoftmaxBackward(const TensorView& y, const TensorView& grad,
                                         SoftmaxOptions options = {}) const;

  absl::StatusOr<SparseAttentionResult> SparseAttention(const SparseAttentionInputs& inputs,
                                                        bool return_scores = false,
                                                        bool return_probabilities = false) const;
  absl::StatusOr<Gradients> SparseAttentionBackward(const SparseAttentionInputs& inputs,
                                                    const TensorView& grad) const;

  absl::StatusOr<BlockMatrix> CreateMatrix(const BlockMatrixSpec& spec,
                                           const BlockMatrixSource& source = {}) const;
  absl::StatusOr<BlockMatrix> LoadMatrix(const std::string& path) const;
  // One that another client made, which stays that client's to release.
  absl::StatusOr<BlockMatrix> AdoptMatrix(const std::string& handle) const;

 private:
  friend class Client;
  Operators(std::shared_ptr<client::Server> server, bool keep)
      : server_(std::move(server)), keep_(keep) {}

  std::shared_ptr<client::Server> server_;
  bool keep_;
};

}  // namespace winnow
