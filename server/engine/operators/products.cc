// The two products over a pattern, and their gradients, which are more of the same.
#include "server/engine/operators/operators.h"
#include "server/engine/operators/pairs.h"

namespace winnow::ops {
namespace {

// q's and k's, in that order.
absl::StatusOr<std::pair<Matrices, Matrices>> CheckFactors(const InputTensor& q,
                                                           const InputTensor& k) {
  WINNOW_ASSIGN_OR_RETURN(const Matrices queries, Matrices::Of(q, "q", "[..., queries, dim]"));
  Matrices keys = queries;
  keys.rows = kAny;
  WINNOW_RETURN_IF_ERROR(CheckOperand(k, "k", keys.dtype, keys.shape(), "[..., keys, dim]"));
  keys.rows = k.shape.end()[-2];
  return std::pair(queries, keys);
}

absl::StatusOr<PerEntry> TakePerEntry(Program& program, const Pairs& pairs,
                                      const InputTensor& tensor, const std::string& field,
                                      DType dtype) {
  WINNOW_RETURN_IF_ERROR(
      CheckOperand(tensor, field, dtype, pairs.layout().entries, "the pattern's entries"));
  return PerEntry{program.In(tensor, field), dtype};
}

}  // namespace

absl::Status SparseDotProduct(Caller& caller, const InputTensor& q, const InputTensor& k,
                              const InputPattern& pattern, Output& products) {
  WINNOW_ASSIGN_OR_RETURN(const auto factors, CheckFactors(q, k));
  const auto& [queries, keys] = factors;
  Program program(caller, caller.keep());
  WINNOW_ASSIGN_OR_RETURN(
      const Pairs pairs,
      Pairs::Of(caller, program, pattern, With(queries.leading, {queries.rows}), keys.rows));
  pairs.Dots(queries, program.In(q, "q"), program.In(k, "k"),
             pairs.Out(products, "products", queries.dtype));
  return program.Run();
}

absl::Status SparseDotProductBackward(Caller& caller, const InputTensor& q, const InputTensor& k,
                                      const InputPattern& pattern, const InputTensor& grad,
                                      Output& grad_q, Output& grad_k) {
  WINNOW_ASSIGN_OR_RETURN(const auto factors, CheckFactors(q, k));
  const auto& [queries, keys] = factors;
  Program program(caller, caller.keep());
  WINNOW_ASSIGN_OR_RETURN(Pairs pairs, Pairs::Of(caller, program, pattern,
                                                 With(queries.leading, {queries.rows}), keys.rows));
  WINNOW_ASSIGN_OR_RETURN(const PerEntry slopes,
                          TakePerEntry(program, pairs, grad, "grad", queries.dtype));
  pairs.SumKeys(queries, slopes, program.In(k, "k"),
                program.Out(grad_q, "grad_q", queries.dtype, queries.shape()));
  pairs.SumQueries(queries, slopes, program.In(q, "q"),
                   program.Out(grad_k, "grad_k", queries.dtype, keys.shape()));
  return program.Run();
}

absl::Status SparseWeightedAverage(Caller& caller, const InputTensor& weights, const InputTensor& v,
                                   const InputPattern& pattern, Output& output) {
  WINNOW_ASSIGN_OR_RETURN(const Matrices values, Matrices::Of(v, "v", "[..., keys, dim]"));
  Program program(caller, caller.keep());
  WINNOW_ASSIGN_OR_RETURN(const Pairs pairs, Pairs::Of(caller, program, pattern,
                                                       With(values.leading, {kAny}), values.rows));
  WINNOW_ASSIGN_OR_RETURN(const PerEntry shares,
                          TakePerEntry(program, pairs, weights, "weights", values.dtype));
  const Shape shape = With(values.leading, {pairs.layout().queries, values.dim});
  pairs.SumKeys(values, shares, program.In(v, "v"),
                program.Out(output, "output", values.dtype, shape));
  return program.Run();
}

absl::Status SparseWeightedAverageBackward(Caller& caller, const InputTensor& weights,
                                           const InputTensor& v, const InputPattern& pattern,
                                           const InputTensor& grad, Output& grad_weights,
                                           Output& grad_v) {
  WINNOW_ASSIGN_OR_RETURN(const Matrices values, Matrices::Of(v, "v", "[..., keys, dim]"));
  Program program(caller, caller.keep());
  WINNOW_ASSIGN_OR_RETURN(
      Pairs pairs, Pairs::Of(caller, program, pattern, With(values.leading, {kAny}), values.rows));
  WINNOW_ASSIGN_OR_RETURN(const PerEntry shares,
                          TakePerEntry(program, pairs, weights, "weights", values.dtype));
  WINNOW_RETURN_IF_ERROR(CheckOperand(grad, "grad", values.dtype,
                                      With(values.leading, {pairs.layout().queries, values.dim}),
                                      "[..., queries, dim]"));
  const Operand slopes = program.In(grad, "grad");
  pairs.Dots(values, slopes, program.In(v, "v"),
             pairs.Out(grad_weights, "grad_weights", values.dtype));
  pairs.SumQueries(values, shares, slopes,
                   program.Out(grad_v, "grad_v", values.dtype, values.shape()));
  return program.Run();
}

}  // namespace winnow::ops
