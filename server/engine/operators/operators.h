// The requests of OperatorsService. Each is validated and planned on its caller's thread, however
// long that takes, and then goes through the scheduler as a Program.
#pragma once

#include "server/engine/operators/caller.h"
#include "winnow/v1/operators.pb.h"

namespace winnow::ops {

// stored.cc
absl::Status StoreTensor(Caller&, const v1::StoreTensorRequest&, v1::StoreTensorResponse&);
absl::Status ReadTensor(Caller&, const v1::ReadTensorRequest&, v1::ReadTensorResponse&);
absl::Status StorePattern(Caller&, const v1::StorePatternRequest&, v1::StorePatternResponse&);

// retrieval.cc
absl::Status BlockMeans(Caller&, const v1::BlockMeansRequest&, v1::BlockMeansResponse&);
absl::Status TopK(Caller&, const v1::TopKRequest&, v1::TopKResponse&);

// products.cc
absl::Status SparseDotProduct(Caller&, const v1::SparseDotProductRequest&,
                              v1::SparseDotProductResponse&);
absl::Status SparseDotProductBackward(Caller&, const v1::SparseDotProductBackwardRequest&,
                                      v1::SparseDotProductBackwardResponse&);
absl::Status SparseWeightedAverage(Caller&, const v1::SparseWeightedAverageRequest&,
                                   v1::SparseWeightedAverageResponse&);
absl::Status SparseWeightedAverageBackward(Caller&, const v1::SparseWeightedAverageBackwardRequest&,
                                           v1::SparseWeightedAverageBackwardResponse&);

// clusters.cc
absl::Status ClusterQueries(Caller&, const v1::ClusterQueriesRequest&, v1::ClusterQueriesResponse&);
absl::Status Aggregate(Caller&, const v1::AggregateRequest&, v1::AggregateResponse&);
absl::Status Broadcast(Caller&, const v1::BroadcastRequest&, v1::BroadcastResponse&);

// softmax.cc
absl::Status Softmax(Caller&, const v1::SoftmaxRequest&, v1::SoftmaxResponse&);
absl::Status SoftmaxBackward(Caller&, const v1::SoftmaxBackwardRequest&,
                             v1::SoftmaxBackwardResponse&);

// sparse_attention.cc
absl::Status SparseAttention(Caller&, const v1::SparseAttentionRequest&,
                             v1::SparseAttentionResponse&);
absl::Status SparseAttentionBackward(Caller&, const v1::SparseAttentionBackwardRequest&,
                                     v1::SparseAttentionBackwardResponse&);

// matrix_contents.cc
absl::Status CreateMatrix(Caller&, const v1::CreateMatrixRequest&, v1::CreateMatrixResponse&);
absl::Status ReadMatrix(Caller&, const v1::ReadMatrixRequest&, v1::ReadMatrixResponse&);
absl::Status WriteMatrix(Caller&, const v1::WriteMatrixRequest&, v1::WriteMatrixResponse&);

// matrix_products.cc
absl::Status BlockMatmul(Caller&, const v1::BlockMatmulRequest&, v1::BlockMatmulResponse&);
absl::Status SampledProduct(Caller&, const v1::SampledProductRequest&, v1::SampledProductResponse&);

// matrix_moves.cc
absl::Status BlockNorm(Caller&, const v1::BlockNormRequest&, v1::BlockNormResponse&);
absl::Status BlockReplace(Caller&, const v1::BlockReplaceRequest&, v1::BlockReplaceResponse&);
absl::Status Prune(Caller&, const v1::PruneRequest&, v1::PruneResponse&);

}  // namespace winnow::ops
