#include "server/engine/operators/operators.h"
#include "server/engine/operators/program.h"
#include "server/engine/operators/shapes.h"

namespace winnow::ops {
namespace {

// Its `part` is all the rows.
absl::StatusOr<SoftmaxRows> RowsOf(const InputTensor& tensor, const std::string& field, bool causal,
                                   bool log) {
  WINNOW_RETURN_IF_ERROR(CheckFloats(tensor, field));
  WINNOW_RETURN_IF_ERROR(CheckShape(tensor, field, AtLeast(causal ? 2 : 1, tensor),
                                    causal ? "[..., rows, columns]" : "[..., columns]"));
  const Shape shape = ShapeOf(tensor);
  WINNOW_RETURN_IF_ERROR(CheckRange("the last dimension of " + field, shape.back(), 0, kMaxCount));
  return SoftmaxRows{.part = {0, shape.back() == 0 ? 0 : Product(WithoutLast(shape))},
                     .width = static_cast<int>(shape.back()),
                     .height = causal ? shape.end()[-2] : 1,
                     .causal = causal,
                     .log = log};
}

// `make` gives the operation for some of the rows, each of which it passes over this often.
void AddRows(Program& program, SoftmaxRows rows, DType dtype, int passes, const auto& make) {
  constexpr int kLeastBytes = 1024;
  const double bytes = static_cast<double>(rows.width) * passes * SizeOf(dtype);
  program.Add(rows.part.end, Program::Each(bytes + kLeastBytes), [=](Part part) mutable {
    rows.part = part;
    return make(rows);
  });
}

}  // namespace

absl::Status Softmax(Caller& caller, const InputTensor& logits,
                     const std::optional<InputTensor>& mask, bool causal, bool log,
                     Output& result) {
  WINNOW_ASSIGN_OR_RETURN(const SoftmaxRows all, RowsOf(logits, "x", causal, log));
  const DType dtype = DTypeOf(logits);
  const Shape shape = ShapeOf(logits);
  const InputTensor added = mask.value_or(InputTensor());
  Program program(caller, caller.keep());
  Operand bias;
  if (mask) {
    WINNOW_RETURN_IF_ERROR(CheckFloats(added, "mask"));
    const int rank = std::clamp(added.rank(), 1, logits.rank());
    WINNOW_RETURN_IF_ERROR(
        CheckShape(added, "mask", absl::MakeConstSpan(shape).last(rank), "the end of x's"));
    bias = program.In(added, "mask");
  }
  const int64_t bias_rows = Product(WithoutLast(ShapeOf(added)));
  const Operand x = program.In(logits, "x");
  const Operand y = program.Out(result, "y", dtype, shape);
  AddRows(program, all, dtype, 2, [&](SoftmaxRows rows) {
    return SoftmaxParams{rows, {x, dtype}, {y, dtype}, {bias, DTypeOf(added)}, bias_rows};
  });
  return program.Run();
}

absl::Status SoftmaxBackward(Caller& caller, const InputTensor& softmax, const InputTensor& grad,
                             bool causal, bool log, Output& grad_x) {
  WINNOW_ASSIGN_OR_RETURN(const SoftmaxRows all, RowsOf(softmax, "y", causal, log));
  const DType dtype = DTypeOf(softmax);
  const Shape shape = ShapeOf(softmax);
  WINNOW_RETURN_IF_ERROR(CheckOperand(grad, "grad", dtype, shape, "y's"));
  Program program(caller, caller.keep());
  const Operand y = program.In(softmax, "y");
  const Operand slopes = program.In(grad, "grad");
  const Operand result = program.Out(grad_x, "grad_x", dtype, shape);
  AddRows(program, all, dtype, 3,
          [&](SoftmaxRows rows) { return SoftmaxBackwardParams{rows, dtype, y, slopes, result}; });
  return program.Run();
}

}  // namespace winnow::ops
