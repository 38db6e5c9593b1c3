// The two products over a pattern, and their gradients, which are more of the same.
#include "server/engine/operators/operators.h"
#include "server/engine/operators/pairs.h"

namespace winnow::ops {
namespace {

// q's and k's, in that order.
absl::StatusOr<std::pair<Matrices, Matrices>> CheckFactors(const auto& request) {
  WINNOW_ASSIGN_OR_RETURN(const Matrices q, Matrices::Of(request.q(), "q", "[..., queries, dim]"));
  WINNOW_RETURN_IF_ERROR(
      CheckOperand(request.k(), "k", q.dtype, With(q.leading, {kAny, q.dim}), "[..., keys, dim]"));
  return std::pair(q, Matrices{q.dtype, q.leading, ShapeOf(request.k()).end()[-2], q.dim});
}

absl::StatusOr<PerEntry> TakePerEntry(Program& program, const Pairs& pairs,
                                      const v1::Tensor& tensor, const std::string& field,
                                      DType dtype) {
  WINNOW_RETURN_IF_ERROR(
      CheckOperand(tensor, field, dtype, pairs.layout().entries, "the pattern's entries"));
  return PerEntry{program.In(tensor, field), dtype};
}

}  // namespace

absl::Status SparseDotProduct(Caller& caller, const v1::SparseDotProductRequest& request,
                              v1::SparseDotProductResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const auto factors, CheckFactors(request));
  const auto& [q, k] = factors;
  v1::Pattern short_form;
  if (request.has_topk()) *short_form.mutable_topk() = request.topk();
  Program program(caller, KeepOf(request));
  WINNOW_ASSIGN_OR_RETURN(
      const Pairs pairs,
      Pairs::Of(caller, program, request.has_topk() ? short_form : request.pattern(),
                With(q.leading, {q.rows}), k.rows));
  pairs.Dots(q, program.In(request.q(), "q"), program.In(request.k(), "k"),
             pairs.Out(*response.mutable_products(), "products", q.dtype));
  return program.Run();
}

absl::Status SparseDotProductBackward(Caller& caller,
                                      const v1::SparseDotProductBackwardRequest& request,
                                      v1::SparseDotProductBackwardResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const auto factors, CheckFactors(request));
  const auto& [q, k] = factors;
  Program program(caller, KeepOf(request));
  WINNOW_ASSIGN_OR_RETURN(Pairs pairs, Pairs::Of(caller, program, request.pattern(),
                                                 With(q.leading, {q.rows}), k.rows));
  WINNOW_ASSIGN_OR_RETURN(const PerEntry grad,
                          TakePerEntry(program, pairs, request.grad(), "grad", q.dtype));
  pairs.SumKeys(q, grad, program.In(request.k(), "k"),
                program.Out(*response.mutable_grad_q(), "grad_q", q.dtype, q.shape()));
  pairs.SumQueries(q, grad, program.In(request.q(), "q"),
                   program.Out(*response.mutable_grad_k(), "grad_k", q.dtype, k.shape()));
  return program.Run();
}

absl::Status SparseWeightedAverage(Caller& caller, const v1::SparseWeightedAverageRequest& request,
                                   v1::SparseWeightedAverageResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const Matrices v, Matrices::Of(request.v(), "v", "[..., keys, dim]"));
  Program program(caller, KeepOf(request));
  WINNOW_ASSIGN_OR_RETURN(const Pairs pairs, Pairs::Of(caller, program, request.pattern(),
                                                       With(v.leading, {kAny}), v.rows));
  WINNOW_ASSIGN_OR_RETURN(const PerEntry weights,
                          TakePerEntry(program, pairs, request.weights(), "weights", v.dtype));
  const Shape shape = With(v.leading, {pairs.layout().queries, v.dim});
  pairs.SumKeys(v, weights, program.In(request.v(), "v"),
                program.Out(*response.mutable_output(), "output", v.dtype, shape));
  return program.Run();
}

absl::Status SparseWeightedAverageBackward(Caller& caller,
                                           const v1::SparseWeightedAverageBackwardRequest& request,
                                           v1::SparseWeightedAverageBackwardResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const Matrices v, Matrices::Of(request.v(), "v", "[..., keys, dim]"));
  Program program(caller, KeepOf(request));
  WINNOW_ASSIGN_OR_RETURN(
      Pairs pairs, Pairs::Of(caller, program, request.pattern(), With(v.leading, {kAny}), v.rows));
  WINNOW_ASSIGN_OR_RETURN(const PerEntry weights,
                          TakePerEntry(program, pairs, request.weights(), "weights", v.dtype));
  WINNOW_RETURN_IF_ERROR(CheckOperand(request.grad(), "grad", v.dtype,
                                      With(v.leading, {pairs.layout().queries, v.dim}),
                                      "[..., queries, dim]"));
  const Operand grad = program.In(request.grad(), "grad");
  pairs.Dots(v, grad, program.In(request.v(), "v"),
             pairs.Out(*response.mutable_grad_weights(), "grad_weights", v.dtype));
  pairs.SumQueries(v, weights, grad,
                   program.Out(*response.mutable_grad_v(), "grad_v", v.dtype, v.shape()));
  return program.Run();
}

}  // namespace winnow::ops
