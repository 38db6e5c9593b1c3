#include "operators/operator_call.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

using client::OperatorCall;

void Put(OperatorCall& call, v1::SparseAttentionInputs& out, const SparseAttentionInputs& inputs) {
  call.Put(out, "q", inputs.q);
  call.Put(out, "k", inputs.k);
  call.Put(out, "v", inputs.v);
  call.Put(*out.mutable_pattern(), inputs.pattern);
  call.Put(out, "key_padding_mask", inputs.key_padding_mask);
  call.Put(out, "attn_mask", inputs.attn_mask);
}

}  // namespace

absl::StatusOr<Tensor> Operators::Store(const TensorView& tensor) const {
  OperatorCall call(server_, /*keep=*/true);
  call.Put(call.Begin(call->mutable_store_tensor()), "tensor", tensor);
  return call.Result();
}

absl::StatusOr<Handle> Operators::StorePattern(const SparsePattern& pattern, int64_t keys) const {
  OperatorCall call(server_, /*keep=*/true);
  auto& request = call.Begin(call->mutable_store_pattern());
  call.Put(*request.mutable_pattern(), pattern);
  request.set_keys(keys);
  WINNOW_ASSIGN_OR_RETURN(const auto reply, call.Send());
  return call.Hold(reply.store_pattern().handle(), reply.store_pattern().lease_seconds());
}

absl::StatusOr<Tensor> Operators::Read(const TensorView& stored) const {
  OperatorCall call(server_, /*keep=*/false);
  call.Put(*call->mutable_read_tensor(), "tensor", stored);
  return call.Result();
}

absl::Status Operators::Release(const Handle& handle) const {
  if (handle == nullptr) return absl::InvalidArgumentError("handle is null");
  OperatorCall call(server_, /*keep=*/false);
  call->mutable_release_sequences()->add_sequences(*handle);
  server_->leases.Forget(*handle);
  return call.Send().status();
}

absl::StatusOr<Tensor> Operators::BlockMeans(const TensorView& keys,
                                             const TensorView& block_table) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_block_means());
  call.Put(request, "keys", keys);
  call.Put(request, "block_table", block_table);
  return call.Result();
}

absl::StatusOr<TopKResult> Operators::TopK(const TensorView& scores, const TensorView& offsets,
                                           const TensorView& k, bool sorted) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_top_k());
  call.Put(request, "scores", scores);
  call.Put(request, "offsets", offsets);
  call.Put(request, "k", k);
  request.set_unsorted(!sorted);
  WINNOW_ASSIGN_OR_RETURN(std::vector<Tensor> results, call.Results());
  return TopKResult{std::move(results[0]), std::move(results[1]), std::move(results[2])};
}

absl::StatusOr<Tensor> Operators::SparseDotProduct(const TensorView& q, const TensorView& k,
                                                   const SparsePattern& pattern) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_sparse_dot_product());
  call.Put(request, "q", q);
  call.Put(request, "k", k);
  call.Put(*request.mutable_pattern(), pattern);
  return call.Result();
}

absl::StatusOr<Gradients> Operators::SparseDotProductBackward(const TensorView& q,
                                                              const TensorView& k,
                                                              const SparsePattern& pattern,
                                                              const TensorView& grad) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_sparse_dot_product_backward());
  call.Put(request, "q", q);
  call.Put(request, "k", k);
  call.Put(*request.mutable_pattern(), pattern);
  call.Put(request, "grad", grad);
  return call.Results();
}

absl::StatusOr<Tensor> Operators::SparseWeightedAverage(const TensorView& weights,
                                                        const TensorView& v,
                                                        const SparsePattern& pattern) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_sparse_weighted_average());
  call.Put(request, "weights", weights);
  call.Put(request, "v", v);
  call.Put(*request.mutable_pattern(), pattern);
  return call.Result();
}

absl::StatusOr<Gradients> Operators::SparseWeightedAverageBackward(const TensorView& weights,
                                                                   const TensorView& v,
                                                                   const SparsePattern& pattern,
                                                                   const TensorView& grad) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_sparse_weighted_average_backward());
  call.Put(request, "weights", weights);
  call.Put(request, "v", v);
  call.Put(*request.mutable_pattern(), pattern);
  call.Put(request, "grad", grad);
  return call.Results();
}

absl::StatusOr<Clusters> Operators::ClusterQueries(const TensorView& q,
                                                   const ClusterOptions& options) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_cluster_queries());
  call.Put(request, "q", q);
  call.Put(request, "lengths", options.lengths);
  request.set_clusters(options.clusters);
  request.set_iterations(options.iterations);
  request.set_bits(options.bits);
  request.set_seed(options.seed);
  WINNOW_ASSIGN_OR_RETURN(std::vector<Tensor> results, call.Results());
  return Clusters{std::move(results[0]), std::move(results[1])};
}

absl::StatusOr<Tensor> Operators::Aggregate(const TensorView& x, const TensorView& groups,
                                            const TensorView& factors) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_aggregate());
  call.Put(request, "x", x);
  call.Put(request, "groups", groups);
  call.Put(request, "factors", factors);
  return call.Result();
}

absl::StatusOr<Tensor> Operators::Broadcast(const TensorView& y, const TensorView& groups,
                                            const TensorView& factors) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_broadcast());
  call.Put(request, "y", y);
  call.Put(request, "groups", groups);
  call.Put(request, "factors", factors);
  return call.Result();
}

absl::StatusOr<Tensor> Operators::Softmax(const TensorView& x, SoftmaxOptions options,
                                          const std::optional<TensorView>& mask) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_softmax());
  call.Put(request, "x", x);
  call.Put(request, "mask", mask);
  request.set_causal(options.causal);
  request.set_log(options.log);
  return call.Result();
}

absl::StatusOr<Tensor> Operators::SoftmaxBackward(const TensorView& y, const TensorView& grad,
                                                  SoftmaxOptions options) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_softmax_backward());
  call.Put(request, "y", y);
  call.Put(request, "grad", grad);
  request.set_causal(options.causal);
  request.set_log(options.log);
  return call.Result();
}

absl::StatusOr<SparseAttentionResult> Operators::SparseAttention(
    const SparseAttentionInputs& inputs, bool return_scores, bool return_probabilities) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_sparse_attention());
  Put(call, *request.mutable_inputs(), inputs);
  request.set_return_scores(return_scores);
  request.set_return_probabilities(return_probabilities);
  WINNOW_ASSIGN_OR_RETURN(std::vector<Tensor> results, call.Results());
  SparseAttentionResult result = {std::move(results.front())};
  if (return_scores) result.scores = std::move(results[1]);
  if (return_probabilities) result.probabilities = std::move(results.back());
  return result;
}

absl::StatusOr<Gradients> Operators::SparseAttentionBackward(const SparseAttentionInputs& inputs,
                                                             const TensorView& grad) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_sparse_attention_backward());
  call.Put(request, "grad", grad);
  Put(call, *request.mutable_inputs(), inputs);
  return call.Results();
}

}  // namespace winnow
