#include "server/engine/operators/matrix.h"
#include "server/engine/operators/operators.h"

namespace winnow::ops {
namespace {

// What a row costs against one block: the device does 16 / size multiplications per byte read.
double RowCost(const MatrixSpec& spec) { return static_cast<double>(spec.block_bytes()) / 16; }

}  // namespace

absl::Status BlockMatmul(Caller& caller, absl::string_view handle, const InputTensor& input,
                         bool transpose, const std::optional<InputTensor>& values, Output& result) {
  WINNOW_ASSIGN_OR_RETURN(const auto found, caller.Find<Matrix>(handle, "matrix"));
  const Matrix& matrix = *found.about;
  const MatrixSpec& spec = matrix.spec;
  const bool by_row = transpose;
  const Index& index = by_row ? matrix.by_row : matrix.by_column;
  BlockMatmulParams params = {.dtype = spec.dtype,
                              .inputs = by_row ? spec.width : spec.height,
                              .lines = static_cast<int>(index.rows.size()),
                              .block_inputs = by_row ? spec.block_width : spec.block_height,
                              .block_outputs = by_row ? spec.block_height : spec.block_width,
                              .flipped = !by_row};
  WINNOW_RETURN_IF_ERROR(CheckOperand(input, "x", spec.dtype,
                                      With(WithoutLast(AtLeast(1, input)), {params.inputs}),
                                      by_row ? "[..., width]" : "[..., height]"));
  if (values) WINNOW_RETURN_IF_ERROR(matrix.CheckValues(*values));
  const Shape leading = WithoutLast(ShapeOf(input));
  params.rows = Product(leading);

  Program program(caller, caller.keep());
  const PlacedIndex lines =
      PlacedIndex::Of(program, index, found, by_row ? Matrix::kByRow : Matrix::kByColumn);
  const Operand blocks = values ? program.In(*values, "values") : ValuesOf(program, found);
  const Operand x = program.In(input, "x");
  const Operand y = program.Out(result, "y", spec.dtype, With(leading, {params.outputs()}));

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

absl::Status SampledProduct(Caller& caller, absl::string_view handle, const InputTensor& left,
                            const InputTensor& right, Output* values) {
  const bool overwrite = values == nullptr;
  if (overwrite && caller.keep()) {
    return Invalid("keep is set, but with overwrite there is no result to keep");
  }
  WINNOW_ASSIGN_OR_RETURN(const auto found, caller.Find<Matrix>(handle, "matrix"));
  const Matrix& matrix = *found.about;
  const MatrixSpec& spec = matrix.spec;
  WINNOW_RETURN_IF_ERROR(CheckOperand(
      left, "a", spec.dtype, With(WithoutLast(AtLeast(1, left)), {spec.height}), "[..., height]"));
  const Shape leading = WithoutLast(ShapeOf(left));
  WINNOW_RETURN_IF_ERROR(
      CheckOperand(right, "b", spec.dtype, With(leading, {spec.width}), "[..., width]"));
  const int64_t rows = Product(leading);

  Program program(caller, caller.keep());
  const Operand positions = program.In(found, Matrix::kPositions);
  const Operand a = program.In(left, "a");
  const Operand b = program.In(right, "b");
  const Operand blocks = overwrite
                             ? program.Scratch(matrix.bytes())
                             : program.Out(*values, "values", spec.dtype, matrix.values_shape());
  program.Add(matrix.slots(), Program::Each(RowCost(spec) * static_cast<double>(rows + 16)),
              [&](Part slots) {
                return SampledProductParams{
                    slots,      positions,         spec.dtype,      a, b, blocks, rows, spec.height,
                    spec.width, spec.block_height, spec.block_width};
              });
  if (overwrite) ReplaceValues(program, found, blocks);
  return program.Run();
}

}  // namespace winnow::ops
