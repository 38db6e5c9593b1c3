// OperatorsService's methods, but for those of matrices.
#include "server/messages/operator_method.h"

namespace winnow::messages {
namespace {

ops::InputPattern Decode(const v1::Pattern& in) {
  return {.topk = If(in.has_topk(), View(in.topk())),
          .groups = If(in.has_groups(), View(in.groups())),
          .offsets = If(in.has_offsets(), View(in.offsets())),
          .columns = If(in.has_columns(), View(in.columns())),
          .handle = in.handle()};
}

ops::AttentionInputs Decode(const v1::SparseAttentionInputs& in) {
  return {.q = View(in.q()),
          .k = View(in.k()),
          .v = View(in.v()),
          .pattern = Decode(in.pattern()),
          .key_padding_mask = If(in.has_key_padding_mask(), View(in.key_padding_mask())),
          .attn_mask = If(in.has_attn_mask(), View(in.attn_mask()))};
}

absl::Status StoreTensor(ops::Caller& caller, const v1::StoreTensorRequest& request,
                         v1::StoreTensorResponse& response) {
  return ops::StoreTensor(caller, View(request.tensor()), Into(response.mutable_tensor()));
}

absl::Status ReadTensor(ops::Caller& caller, const v1::ReadTensorRequest& request,
                        v1::ReadTensorResponse& response) {
  return ops::ReadTensor(caller, View(request.tensor()), Into(response.mutable_tensor()));
}

absl::Status StorePattern(ops::Caller& caller, const v1::StorePatternRequest& request,
                          v1::StorePatternResponse& response) {
  ops::Receipt receipt;
  WINNOW_RETURN_IF_ERROR(
      ops::StorePattern(caller, Decode(request.pattern()), request.keys(), receipt));
  SetReceipt(receipt, response);
  return absl::OkStatus();
}

absl::Status BlockMeans(ops::Caller& caller, const v1::BlockMeansRequest& request,
                        v1::BlockMeansResponse& response) {
  return ops::BlockMeans(caller, View(request.keys()), View(request.block_table()),
                         Into(response.mutable_means()));
}

absl::Status TopK(ops::Caller& caller, const v1::TopKRequest& request, v1::TopKResponse& response) {
  return ops::TopK(caller, View(request.scores()), View(request.offsets()), View(request.k()),
                   !request.unsorted(), Into(response.mutable_values()),
                   Into(response.mutable_indices()), Into(response.mutable_offsets()));
}

absl::Status SparseDotProduct(ops::Caller& caller, const v1::SparseDotProductRequest& request,
                              v1::SparseDotProductResponse& response) {
  const ops::InputPattern pattern = request.has_topk()
                                        ? ops::InputPattern{.topk = View(request.topk())}
                                        : Decode(request.pattern());
  return ops::SparseDotProduct(caller, View(request.q()), View(request.k()), pattern,
                               Into(response.mutable_products()));
}

absl::Status SparseDotProductBackward(ops::Caller& caller,
                                      const v1::SparseDotProductBackwardRequest& request,
                                      v1::SparseDotProductBackwardResponse& response) {
  return ops::SparseDotProductBackward(
      caller, View(request.q()), View(request.k()), Decode(request.pattern()), View(request.grad()),
      Into(response.mutable_grad_q()), Into(response.mutable_grad_k()));
}

absl::Status SparseWeightedAverage(ops::Caller& caller,
                                   const v1::SparseWeightedAverageRequest& request,
                                   v1::SparseWeightedAverageResponse& response) {
  return ops::SparseWeightedAverage(caller, View(request.weights()), View(request.v()),
                                    Decode(request.pattern()), Into(response.mutable_output()));
}

absl::Status SparseWeightedAverageBackward(ops::Caller& caller,
                                           const v1::SparseWeightedAverageBackwardRequest& request,
                                           v1::SparseWeightedAverageBackwardResponse& response) {
  return ops::SparseWeightedAverageBackward(
      caller, View(request.weights()), View(request.v()), Decode(request.pattern()),
      View(request.grad()), Into(response.mutable_grad_weights()), Into(response.mutable_grad_v()));
}

absl::Status ClusterQueries(ops::Caller& caller, const v1::ClusterQueriesRequest& request,
                            v1::ClusterQueriesResponse& response) {
  const ops::ClusterRequest wanted = {.q = View(request.q()),
                                      .lengths = If(request.has_lengths(), View(request.lengths())),
                                      .clusters = request.clusters(),
                                      .iterations = request.iterations(),
                                      .bits = request.bits(),
                                      .seed = request.seed()};
  return ops::ClusterQueries(caller, wanted, Into(response.mutable_groups()),
                             Into(response.mutable_counts()));
}

absl::Status Aggregate(ops::Caller& caller, const v1::AggregateRequest& request,
                       v1::AggregateResponse& response) {
  return ops::Aggregate(caller, View(request.x()), View(request.groups()), View(request.factors()),
                        Into(response.mutable_y()));
}

absl::Status Broadcast(ops::Caller& caller, const v1::BroadcastRequest& request,
                       v1::BroadcastResponse& response) {
  return ops::Broadcast(caller, View(request.y()), View(request.groups()), View(request.factors()),
                        Into(response.mutable_x()));
}

absl::Status Softmax(ops::Caller& caller, const v1::SoftmaxRequest& request,
                     v1::SoftmaxResponse& response) {
  return ops::Softmax(caller, View(request.x()), If(request.has_mask(), View(request.mask())),
                      request.causal(), request.log(), Into(response.mutable_y()));
}

absl::Status SoftmaxBackward(ops::Caller& caller, const v1::SoftmaxBackwardRequest& request,
                             v1::SoftmaxBackwardResponse& response) {
  return ops::SoftmaxBackward(caller, View(request.y()), View(request.grad()), request.causal(),
                              request.log(), Into(response.mutable_grad_x()));
}

absl::Status SparseAttention(ops::Caller& caller, const v1::SparseAttentionRequest& request,
                             v1::SparseAttentionResponse& response) {
  Into scores(request.return_scores() ? response.mutable_scores() : nullptr);
  Into probabilities(request.return_probabilities() ? response.mutable_probabilities() : nullptr);
  return ops::SparseAttention(caller, Decode(request.inputs()), Into(response.mutable_output()),
                              scores, probabilities);
}

absl::Status SparseAttentionBackward(ops::Caller& caller,
                                     const v1::SparseAttentionBackwardRequest& request,
                                     v1::SparseAttentionBackwardResponse& response) {
  return ops::SparseAttentionBackward(
      caller, Decode(request.inputs()), View(request.grad()), Into(response.mutable_grad_q()),
      Into(response.mutable_grad_k()), Into(response.mutable_grad_v()));
}

}  // namespace

std::vector<Method> OperatorMethods() {
  return {Operator(StoreTensor),
          Operator(ReadTensor),
          Operator(StorePattern),
          Operator(BlockMeans),
          Operator(TopK),
          Operator(SparseDotProduct),
          Operator(SparseDotProductBackward),
          Operator(SparseWeightedAverage),
          Operator(SparseWeightedAverageBackward),
          Operator(ClusterQueries),
          Operator(Aggregate),
          Operator(Broadcast),
          Operator(Softmax),
          Operator(SoftmaxBackward),
          Operator(SparseAttention),
          Operator(SparseAttentionBackward)};
}

}  // namespace winnow::messages
