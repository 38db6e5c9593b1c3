#include "server/engine/operators/operators.h"
#include "server/engine/operators/program.h"
#include "server/engine/operators/shapes.h"

namespace winnow::ops {
namespace {

// Its `part` is all the rows.
absl::StatusOr<SoftmaxRows> RowsOf(const v1::Tensor& tensor, const std::string& field, bool causal,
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

absl::Status Softmax(Caller& caller, const v1::SoftmaxRequest& request,
                     v1::SoftmaxResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const SoftmaxRows all,
                          RowsOf(request.x(), "x", request.causal(), request.log()));
  const DType dtype = DTypeOf(request.x());
  const Shape shape = ShapeOf(request.x());
  const v1::Tensor& mask = request.mask();
  Program program(caller, KeepOf(request));
  Operand bias;
  if (request.has_mask()) {
    WINNOW_RETURN_IF_ERROR(CheckFloats(mask, "mask"));
    const int rank = std::clamp(mask.shape_size(), 1, request.x().shape_size());
    WINNOW_RETURN_IF_ERROR(
        CheckShape(mask, "mask", {shape.end() - rank, shape.end()}, "the end of x's"));
    bias = program.In(mask, "mask");
  }
  const int64_t bias_rows = Product(WithoutLast(ShapeOf(mask)));
  const Operand x = program.In(request.x(), "x");
  const Operand y = program.Out(*response.mutable_y(), "y", dtype, shape);
  AddRows(program, all, dtype, 2, [&](SoftmaxRows rows) {
    return SoftmaxParams{rows, {x, dtype}, {y, dtype}, {bias, DTypeOf(mask)}, bias_rows};
  });
  return program.Run();
}

absl::Status SoftmaxBackward(Caller& caller, const v1::SoftmaxBackwardRequest& request,
                             v1::SoftmaxBackwardResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const SoftmaxRows all,
                          RowsOf(request.y(), "y", request.causal(), request.log()));
  const DType dtype = DTypeOf(request.y());
  const Shape shape = ShapeOf(request.y());
  WINNOW_RETURN_IF_ERROR(CheckOperand(request.grad(), "grad", dtype, shape, "y's"));
  Program program(caller, KeepOf(request));
  const Operand y = program.In(request.y(), "y");
  const Operand grad = program.In(request.grad(), "grad");
  const Operand result = program.Out(*response.mutable_grad_x(), "grad_x", dtype, shape);
  AddRows(program, all, dtype, 3,
          [&](SoftmaxRows rows) { return SoftmaxBackwardParams{rows, dtype, y, grad, result}; });
  return program.Run();
}

}  // namespace winnow::ops
