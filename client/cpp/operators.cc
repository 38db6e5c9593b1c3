#include "convert.h"
#include "tracker.h"
#include "winnow/client.h"
#include "winnow/status_macros.h"

namespace winnow {

using client::Encode;
using client::Take;

absl::StatusOr<Tensor> Operators::BlockMeans(const TensorView& keys,
                                             const TensorView& block_table) const {
  v1::SessionRequest call;
  v1::BlockMeansRequest& request = *call.mutable_block_means();
  WINNOW_RETURN_IF_ERROR(Encode(keys, "keys", *request.mutable_keys()));
  WINNOW_RETURN_IF_ERROR(Encode(block_table, "block_table", *request.mutable_block_table()));
  WINNOW_ASSIGN_OR_RETURN(auto reply, core_->connection.Call(call));
  return Take(*reply.mutable_block_means()->mutable_means());
}

absl::StatusOr<Tensor> Operators::SparseDotProduct(const TensorView& q, const TensorView& k,
                                                   const TensorView& topk) const {
  v1::SessionRequest call;
  v1::SparseDotProductRequest& request = *call.mutable_sparse_dot_product();
  WINNOW_RETURN_IF_ERROR(Encode(q, "q", *request.mutable_q()));
  WINNOW_RETURN_IF_ERROR(Encode(k, "k", *request.mutable_k()));
  WINNOW_RETURN_IF_ERROR(Encode(topk, "topk", *request.mutable_topk()));
  WINNOW_ASSIGN_OR_RETURN(auto reply, core_->connection.Call(call));
  return Take(*reply.mutable_sparse_dot_product()->mutable_products());
}

absl::StatusOr<TopKResult> Operators::TopK(const TensorView& scores, const TensorView& offsets,
                                           const TensorView& k, bool sorted) const {
  v1::SessionRequest call;
  v1::TopKRequest& request = *call.mutable_top_k();
  WINNOW_RETURN_IF_ERROR(Encode(scores, "scores", *request.mutable_scores()));
  WINNOW_RETURN_IF_ERROR(Encode(offsets, "offsets", *request.mutable_offsets()));
  WINNOW_RETURN_IF_ERROR(Encode(k, "k", *request.mutable_k()));
  request.set_unsorted(!sorted);
  WINNOW_ASSIGN_OR_RETURN(auto reply, core_->connection.Call(call));
  v1::TopKResponse& response = *reply.mutable_top_k();
  return TopKResult{Take(*response.mutable_values()), Take(*response.mutable_indices()),
                    Take(*response.mutable_offsets())};
}

}  // namespace winnow
