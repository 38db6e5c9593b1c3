#include "operators/operator_call.h"
#include "transport/convert.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

using client::OperatorCall;
using client::Take;

// `want` says which parts.
absl::StatusOr<v1::ReadMatrixResponse> Read(const std::shared_ptr<client::Server>& server,
                                            const std::string& handle,
                                            void (v1::ReadMatrixRequest::*want)(bool)) {
  OperatorCall call(server, /*keep=*/false);
  call->mutable_read_matrix()->set_matrix(handle);
  if (want != nullptr) (call->mutable_read_matrix()->*want)(true);
  WINNOW_ASSIGN_OR_RETURN(auto reply, call.Send());
  return std::move(*reply.mutable_read_matrix());
}

v1::SampledProductRequest& PutFactors(OperatorCall& call, const Handle& matrix, const TensorView& a,
                                      const TensorView& b) {
  auto& request = call.Begin(call->mutable_sampled_product());
  request.set_matrix(*matrix);
  call.Put(request, "a", a);
  call.Put(request, "b", b);
  return request;
}

}  // namespace

absl::StatusOr<BlockMatrix> Operators::CreateMatrix(const BlockMatrixSpec& spec,
                                                    const BlockMatrixSource& source) const {
  const auto several = [](const auto&... choices) {
    return (static_cast<bool>(choices) + ...) > 1;
  };
  if (several(source.positions, source.mask, source.count) ||
      several(source.dense, source.values, source.random)) {
    return absl::InvalidArgumentError(
        "a matrix takes only one of positions, mask and count, and one of dense, values and "
        "random");
  }
  OperatorCall call(server_, /*keep=*/true);
  auto& request = call.Begin(call->mutable_create_matrix());
  request.mutable_spec()->set_dtype(static_cast<v1::DType>(spec.dtype));
  request.mutable_spec()->set_height(spec.height);
  request.mutable_spec()->set_width(spec.width);
  request.mutable_spec()->set_block_height(spec.block_height);
  request.mutable_spec()->set_block_width(spec.block_width);
  call.Put(request, "positions", source.positions);
  call.Put(request, "mask", source.mask);
  call.Put(request, "dense", source.dense);
  call.Put(request, "values", source.values);
  if (source.count) request.set_count(*source.count);
  if (source.random) request.set_random(true);
  request.set_seed(source.seed);
  WINNOW_ASSIGN_OR_RETURN(const auto reply, call.Send());
  const v1::Matrix& matrix = reply.create_matrix().matrix();
  return BlockMatrix(server_, call.Hold(matrix.handle(), matrix.lease_seconds()), spec,
                     matrix.slots());
}

absl::StatusOr<BlockMatrix> Operators::AdoptMatrix(const std::string& handle) const {
  WINNOW_ASSIGN_OR_RETURN(const auto reply, winnow::Read(server_, handle, nullptr));
  const v1::Matrix& matrix = reply.matrix();
  const v1::MatrixSpec& spec = matrix.spec();
  return BlockMatrix(
      server_, OperatorCall(server_, false).Hold(handle, matrix.lease_seconds(), /*owned=*/false),
      {static_cast<DType>(spec.dtype()), spec.height(), spec.width(), spec.block_height(),
       spec.block_width()},
      matrix.slots());
}

BlockMatrix BlockMatrix::Keeping() const {
  BlockMatrix keeping = *this;
  keeping.keep_ = true;
  return keeping;
}

absl::StatusOr<Tensor> BlockMatrix::Matmul(const TensorView& x, bool transpose,
                                           const std::optional<TensorView>& values) const {
  OperatorCall call(server_, keep_);
  auto& request = call.Begin(call->mutable_block_matmul());
  request.set_matrix(*handle_);
  request.set_transpose(transpose);
  call.Put(request, "x", x);
  call.Put(request, "values", values);
  return call.Result();
}

absl::StatusOr<Tensor> BlockMatrix::SampledProduct(const TensorView& a, const TensorView& b) const {
  OperatorCall call(server_, keep_);
  PutFactors(call, handle_, a, b);
  return call.Result();
}

absl::Status BlockMatrix::OverwriteWithProduct(const TensorView& a, const TensorView& b) const {
  OperatorCall call(server_, /*keep=*/false);
  PutFactors(call, handle_, a, b).set_overwrite(true);
  return call.Send().status();
}

absl::StatusOr<int64_t> BlockMatrix::Version() const {
  WINNOW_ASSIGN_OR_RETURN(const auto reply, Read(server_, *handle_, nullptr));
  return reply.matrix().version();
}

absl::StatusOr<BlockIndex> BlockMatrix::Index() const {
  WINNOW_ASSIGN_OR_RETURN(auto reply, Read(server_, *handle_, &v1::ReadMatrixRequest::set_index));
  v1::MatrixIndex& index = *reply.mutable_index();
  return BlockIndex{Take(*index.mutable_positions()),      Take(*index.mutable_mask()),
                    Take(*index.mutable_row_offsets()),    Take(*index.mutable_row_pairs()),
                    Take(*index.mutable_column_offsets()), Take(*index.mutable_column_pairs())};
}

absl::StatusOr<Tensor> BlockMatrix::Values() const {
  WINNOW_ASSIGN_OR_RETURN(auto reply, Read(server_, *handle_, &v1::ReadMatrixRequest::set_values));
  return Take(*reply.mutable_values());
}

absl::StatusOr<Tensor> BlockMatrix::ToDense() const {
  WINNOW_ASSIGN_OR_RETURN(auto reply, Read(server_, *handle_, &v1::ReadMatrixRequest::set_dense));
  return Take(*reply.mutable_dense());
}

absl::Status BlockMatrix::SetValues(const TensorView& values) const {
  OperatorCall call(server_, /*keep=*/false);
  call->mutable_write_matrix()->set_matrix(*handle_);
  call.Put(*call->mutable_write_matrix(), "values", values);
  return call.Send().status();
}

absl::StatusOr<Tensor> BlockMatrix::BlockNorm() const {
  OperatorCall call(server_, /*keep=*/false);
  call->mutable_block_norm()->set_matrix(*handle_);
  return call.Result();
}

absl::Status BlockMatrix::BlockReplace(const TensorView& moves) const {
  OperatorCall call(server_, /*keep=*/false);
  call->mutable_block_replace()->set_matrix(*handle_);
  call.Put(*call->mutable_block_replace(), "moves", moves);
  return call.Send().status();
}

absl::StatusOr<Tensor> BlockMatrix::Prune(double ratio, uint64_t seed) const {
  OperatorCall call(server_, /*keep=*/false);
  v1::PruneRequest& request = *call->mutable_prune();
  request.set_matrix(*handle_);
  request.set_ratio(ratio);
  request.set_seed(seed);
  request.set_idempotency_key(OperatorCall::NewKey());
  return call.Result();
}

}  // namespace winnow
