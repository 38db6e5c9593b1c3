#include "server/engine/operators/matrix.h"
#include "server/engine/operators/operators.h"

namespace winnow::ops {
namespace {

// What a row costs against one block: the device does 16 / size multiplications per byte read.
double RowCost(const MatrixSpec& spec) { return static_cast<double>(spec.block_bytes()) / 16; }

}  // namespace

absl::Status BlockMatmul(Caller& caller, const v1::BlockMatmulRequest& request,
                         v1::BlockMatmulResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const auto found, caller.Find<Matrix>(request.matrix(), "matrix"));
  const Matrix& matrix = *found.about;
  const MatrixSpec& spec = matrix.spec;
  const bool by_row = request.transpose();
  const Index& index = by_row ? matrix.by_row : matrix.by_column;
  BlockMatmulParams params = {.dtype = spec.dtype,
                              .inputs = by_row ? spec.width : spec.height,
                              .lines = static_cast<int>(index.rows.size()),
                              .block_inputs = by_row ? spec.block_width : spec.block_height,
                              .block_outputs = by_row ? spec.block_height : spec.block_width,
                              .flipped = !by_row};
  WINNOW_RETURN_IF_ERROR(CheckOperand(request.x(), "x", spec.dtype,
                                      With(WithoutLast(AtLeast(1, request.x())), {params.inputs}),
                                      by_row ? "[..., width]" : "[..., height]"));
  if (request.has_values()) WINNOW_RETURN_IF_ERROR(matrix.CheckValues(request.values()));
  const Shape leading = WithoutLast(ShapeOf(request.x()));
  params.rows = Product(leading);

  Program program(caller, KeepOf(request));
  const PlacedIndex lines =
      PlacedIndex::Of(program, index, found, by_row ? Matrix::kByRow : Matrix::kByColumn);
  const Operand blocks =
      request.has_values() ? program.In(request.values(), "values") : ValuesOf(program, found);
  const Operand x = program.In(request.x(), "x");
  const Operand y =
      program.Out(*response.mutable_y(), "y", spec.dtype, With(leading, {params.outputs()}));

  // Storing a line's results costs about as much as one more block.
  const auto cost = [&](int64_t tiles) {
    const auto [rounds, line] = std::div(tiles, int64_t{params.lines});
    const auto blocks_before =
        static_cast<double>(rounds * index.pairs + index.rows[line].first_entry + tiles);
    return blocks_before * RowCost(spec) *
           static_cast<double>(std::clamp<int64_t>(params.rows, 16, BlockMatmulParams::kTileRows));
  };
  const int64_t tiles = y.bytes() == 0 ? 0 : CeilDiv(params.rows, params.kTileRows) * params.lines;
  program.Add(tiles, cost, [&](Part part) {
    params.tiles = part;
    params.pattern = lines.pattern();
    params.x = x;
    params.blocks = blocks;
    params.y = y;
    return params;
  });
  return program.Run();
}

absl::Status SampledProduct(Caller& caller, const v1::SampledProductRequest& request,
                            v1::SampledProductResponse& response) {
  if (request.overwrite() && request.has_keep()) {
    return Invalid("keep is set, but with overwrite there is no result to keep");
  }
  WINNOW_ASSIGN_OR_RETURN(const auto found, caller.Find<Matrix>(request.matrix(), "matrix"));
  const Matrix& matrix = *found.about;
  const MatrixSpec& spec = matrix.spec;
  WINNOW_RETURN_IF_ERROR(CheckOperand(request.a(), "a", spec.dtype,
                                      With(WithoutLast(AtLeast(1, request.a())), {spec.height}),
                                      "[..., height]"));
  const Shape leading = WithoutLast(ShapeOf(request.a()));
  WINNOW_RETURN_IF_ERROR(
      CheckOperand(request.b(), "b", spec.dtype, With(leading, {spec.width}), "[..., width]"));
  const int64_t rows = Product(leading);

  Program program(caller, KeepOf(request));
  const Operand positions = program.In(found, Matrix::kPositions);
  const Operand a = program.In(request.a(), "a");
  const Operand b = program.In(request.b(), "b");
  const Operand blocks = request.overwrite() ? program.Scratch(matrix.bytes())
                                             : program.Out(*response.mutable_values(), "values",
                                                           spec.dtype, matrix.values_shape());
  program.Add(matrix.slots(), Program::Each(RowCost(spec) * static_cast<double>(rows + 16)),
              [&](Part slots) {
                return SampledProductParams{
                    slots,      positions,         spec.dtype,      a, b, blocks, rows, spec.height,
                    spec.width, spec.block_height, spec.block_width};
              });
  if (request.overwrite()) ReplaceValues(program, found, blocks);
  return program.Run();
}

}  // namespace winnow::ops
