// OperatorsService's methods about block-sparse matrices.
#include "server/messages/operator_method.h"

namespace winnow::messages {
namespace {

void Encode(const ops::MatrixInfo& info, v1::Matrix& out) {
  SetReceipt(info.receipt, out);
  v1::MatrixSpec& spec = *out.mutable_spec();
  spec.set_dtype(static_cast<v1::DType>(info.spec.dtype));
  spec.set_height(info.spec.height);
  spec.set_width(info.spec.width);
  spec.set_block_height(info.spec.block_height);
  spec.set_block_width(info.spec.block_width);
  out.set_slots(info.slots);
  out.set_version(info.version);
}

void MoveIndex(BlockIndex& index, v1::MatrixIndex& out) {
  Move(index.positions, *out.mutable_positions());
  Move(index.mask, *out.mutable_mask());
  Move(index.row_offsets, *out.mutable_row_offsets());
  Move(index.row_pairs, *out.mutable_row_pairs());
  Move(index.column_offsets, *out.mutable_column_offsets());
  Move(index.column_pairs, *out.mutable_column_pairs());
}

absl::Status CreateMatrix(ops::Caller& caller, const v1::CreateMatrixRequest& request,
                          v1::CreateMatrixResponse& response) {
  const v1::MatrixSpec& in = request.spec();
  WINNOW_ASSIGN_OR_RETURN(const auto spec,
                          ops::MatrixSpec::Parse(in.dtype(), in.height(), in.width(),
                                                 in.block_height(), in.block_width()));
  const ops::MatrixSource source = {
      .positions = If(request.has_positions(), View(request.positions())),
      .mask = If(request.has_mask(), View(request.mask())),
      .count = If(request.has_count(), request.count()),
      .dense = If(request.has_dense(), View(request.dense())),
      .values = If(request.has_values(), View(request.values())),
      .random = request.random(),
      .seed = request.seed()};
  ops::MatrixInfo info;
  WINNOW_RETURN_IF_ERROR(ops::CreateMatrix(caller, spec, source, info));
  Encode(info, *response.mutable_matrix());
  return absl::OkStatus();
}

absl::Status ReadMatrix(ops::Caller& caller, const v1::ReadMatrixRequest& request,
                        v1::ReadMatrixResponse& response) {
  ops::MatrixInfo info;
  BlockIndex index;
  Into values(request.values() ? response.mutable_values() : nullptr);
  Into dense(request.dense() ? response.mutable_dense() : nullptr);
  WINNOW_RETURN_IF_ERROR(ops::ReadMatrix(caller, request.matrix(), info,
                                         request.index() ? &index : nullptr, values, dense));
  Encode(info, *response.mutable_matrix());
  if (request.index()) MoveIndex(index, *response.mutable_index());
  return absl::OkStatus();
}

absl::Status WriteMatrix(ops::Caller& caller, const v1::WriteMatrixRequest& request,
                         v1::WriteMatrixResponse& /*response*/) {
  return ops::WriteMatrix(caller, request.matrix(), View(request.values()));
}

absl::Status BlockMatmul(ops::Caller& caller, const v1::BlockMatmulRequest& request,
                         v1::BlockMatmulResponse& response) {
  return ops::BlockMatmul(caller, request.matrix(), View(request.x()), request.transpose(),
                          If(request.has_values(), View(request.values())),
                          Into(response.mutable_y()));
}

absl::Status SampledProduct(ops::Caller& caller, const v1::SampledProductRequest& request,
                            v1::SampledProductResponse& response) {
  Into values(request.overwrite() ? nullptr : response.mutable_values());
  return ops::SampledProduct(caller, request.matrix(), View(request.a()), View(request.b()),
                             values);
}

absl::Status BlockNorm(ops::Caller& caller, const v1::BlockNormRequest& request,
                       v1::BlockNormResponse& response) {
  return ops::BlockNorm(caller, request.matrix(), Into(response.mutable_norms()));
}

absl::Status BlockReplace(ops::Caller& caller, const v1::BlockReplaceRequest& request,
                          v1::BlockReplaceResponse& /*response*/) {
  return ops::BlockReplace(caller, request.matrix(), View(request.moves()));
}

absl::Status Prune(ops::Caller& caller, const v1::PruneRequest& request,
                   v1::PruneResponse& response) {
  return ops::Prune(caller, request.matrix(), request.ratio(), request.seed(),
                    request.idempotency_key(), Into(response.mutable_stayed()));
}

}  // namespace

std::vector<Method> MatrixMethods() {
  return {Operator(CreateMatrix), Operator(ReadMatrix),     Operator(WriteMatrix),
          Operator(BlockMatmul),  Operator(SampledProduct), Operator(BlockNorm),
          Operator(BlockReplace), Operator(Prune)};
}

}  // namespace winnow::messages
