// The operators. Each is validated and planned on its caller's thread, however long that takes, and
// then goes through the scheduler as a Program. proto/winnow/v1 has the shapes and limits.
//
// Results come last, and one that is a pointer is null if it is not wanted. ABORTED means that
// another call changed a matrix meanwhile, and that this one is to be repeated.
#pragma once

#include <optional>

#include "server/engine/operators/layout.h"
#include "server/engine/operators/matrix.h"
#include "winnow/results.h"

namespace winnow::ops {

struct ClusterRequest {
  InputTensor q;
  std::optional<InputTensor> lengths;
  int64_t clusters = 0;
  int64_t iterations = 0;
  int64_t bits = 0;
  uint64_t seed = 0;
};

struct AttentionInputs {
  InputTensor q;
  InputTensor k;
  InputTensor v;
  InputPattern pattern;
  std::optional<InputTensor> key_padding_mask;
  std::optional<InputTensor> attn_mask;
};

struct MatrixSource {
  // Which blocks it has: at most one of these. The default is all.
  std::optional<InputTensor> positions;
  std::optional<InputTensor> mask;
  std::optional<int64_t> count;
  // What they hold: at most one of these. The default is zeros.
  std::optional<InputTensor> dense;
  std::optional<InputTensor> values;
  bool random = false;

  uint64_t seed = 0;
};

struct MatrixInfo {
  Receipt receipt;
  MatrixSpec spec;
  int64_t slots = 0;
  int64_t version = 0;
};

// stored.cc
absl::Status StoreTensor(Caller& caller, const InputTensor& tensor, Output& stored);
absl::Status ReadTensor(Caller& caller, const InputTensor& tensor, Output& contents);
absl::Status StorePattern(Caller& caller, const InputPattern& pattern, int64_t keys,
                          Receipt& receipt);

// retrieval.cc
absl::Status BlockMeans(Caller& caller, const InputTensor& keys, const InputTensor& block_table,
                        Output& result);
absl::Status TopK(Caller& caller, const InputTensor& scores, const InputTensor& segment_offsets,
                  const InputTensor& k, bool sorted, Output& best_values, Output& best_indices,
                  Output& best_offsets);

// products.cc
absl::Status SparseDotProduct(Caller& caller, const InputTensor& q, const InputTensor& k,
                              const InputPattern& pattern, Output& products);
absl::Status SparseDotProductBackward(Caller& caller, const InputTensor& q, const InputTensor& k,
                                      const InputPattern& pattern, const InputTensor& grad,
                                      Output& grad_q, Output& grad_k);
absl::Status SparseWeightedAverage(Caller& caller, const InputTensor& weights, const InputTensor& v,
                                   const InputPattern& pattern, Output& output);
absl::Status SparseWeightedAverageBackward(Caller& caller, const InputTensor& weights,
                                           const InputTensor& v, const InputPattern& pattern,
                                           const InputTensor& grad, Output& grad_weights,
                                           Output& grad_v);

// clusters.cc
absl::Status ClusterQueries(Caller& caller, const ClusterRequest& request, Output& query_groups,
                            Output& group_sizes);
absl::Status Aggregate(Caller& caller, const InputTensor& x, const InputTensor& groups,
                       const InputTensor& factors, Output& y);
absl::Status Broadcast(Caller& caller, const InputTensor& y, const InputTensor& groups,
                       const InputTensor& factors, Output& x);

// softmax.cc
absl::Status Softmax(Caller& caller, const InputTensor& logits,
                     const std::optional<InputTensor>& mask, bool causal, bool log, Output& result);
absl::Status SoftmaxBackward(Caller& caller, const InputTensor& softmax, const InputTensor& grad,
                             bool causal, bool log, Output& grad_x);

// sparse_attention.cc
absl::Status SparseAttention(Caller& caller, const AttentionInputs& inputs, Output& result,
                             Output* scores, Output* probabilities);
absl::Status SparseAttentionBackward(Caller& caller, const AttentionInputs& inputs,
                                     const InputTensor& grad, Output& grad_q, Output& grad_k,
                                     Output& grad_v);

// matrix_contents.cc
absl::Status CreateMatrix(Caller& caller, const MatrixSpec& spec, const MatrixSource& source,
                          MatrixInfo& info);
absl::Status ReadMatrix(Caller& caller, absl::string_view handle, MatrixInfo& info,
                        BlockIndex* index, Output* values, Output* dense);
absl::Status WriteMatrix(Caller& caller, absl::string_view handle, const InputTensor& values);

// matrix_products.cc
// `values` stand in for the matrix's own.
absl::Status BlockMatmul(Caller& caller, absl::string_view handle, const InputTensor& input,
                         bool transpose, const std::optional<InputTensor>& values, Output& result);
// Without `values`, the result replaces the matrix's own.
absl::Status SampledProduct(Caller& caller, absl::string_view handle, const InputTensor& left,
                            const InputTensor& right, Output* values);

// matrix_moves.cc
absl::Status BlockNorm(Caller& caller, absl::string_view handle, Output& norms);
// Each row of `table` is a row, a column and the slot that moves there.
absl::Status BlockReplace(Caller& caller, absl::string_view handle, const InputTensor& table);
// The result has 1 for each slot that stayed.
absl::Status Prune(Caller& caller, absl::string_view handle, double ratio, uint64_t seed,
                   absl::string_view idempotency_key, Output& result);

}  // namespace winnow::ops
