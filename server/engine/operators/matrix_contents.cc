// Making a matrix, and reading and writing what it holds.
#include "kernels/cpu/element.h"
#include "server/engine/operators/matrix.h"
#include "server/engine/operators/operators.h"

namespace winnow::ops {
namespace {

absl::StatusOr<std::vector<Position>> ChoosePositions(Caller& caller,
                                                      const v1::CreateMatrixRequest& request,
                                                      const MatrixSpec& spec, Random& random) {
  std::vector<Position> positions;
  if (request.has_positions()) {
    WINNOW_ASSIGN_OR_RETURN(
        const Indices indices,
        caller.ReadIndices(request.positions(), "positions", {kAny, 2}, "[slots, 2]"));
    for (int64_t i = 0; i < indices.size(); i += 2) {
      WINNOW_ASSIGN_OR_RETURN(positions.emplace_back(), spec.ReadPosition(indices, "positions", i));
    }
    if (!request.has_values()) std::ranges::sort(positions);
  } else if (request.has_mask()) {
    WINNOW_RETURN_IF_ERROR(CheckShape(request.mask(), "mask", {spec.rows(), spec.columns()},
                                      "[height / block_height, width / block_width]"));
    WINNOW_ASSIGN_OR_RETURN(const auto flags, caller.ReadFlags(request.mask(), "mask"));
    for (int64_t i = 0; i < std::ssize(flags); ++i) {
      if (flags[i] != 0) positions.emplace_back(i / spec.columns(), i % spec.columns());
    }
  } else {
    const int64_t count = request.has_count() ? request.count() : spec.positions();
    WINNOW_RETURN_IF_ERROR(CheckRange("count", count, 0, spec.positions()));
    WINNOW_RETURN_IF_ERROR(caller.CheckRoom("the matrix", count * spec.block_bytes()));
    positions = spec.ChooseFree({}, count, random);
  }
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the number of slots", std::ssize(positions), 0, kMaxCount / 2));
  WINNOW_RETURN_IF_ERROR(
      caller.CheckRoom("the matrix", std::ssize(positions) * spec.block_bytes()));
  return positions;
}

// Calls `copy(in_values, in_dense, bytes)` with the offsets of each row of each block.
void ForEachRun(const Matrix& matrix, const auto& copy) {
  const MatrixSpec& spec = matrix.spec;
  const int64_t bytes = int64_t{spec.block_width} * SizeOf(spec.dtype);
  for (int64_t in_values = 0; const auto [row, column] : matrix.positions) {
    for (int64_t i = 0; i < spec.block_height; ++i, in_values += bytes) {
      copy(in_values, ((row * spec.block_height + i) * spec.columns() + column) * bytes, bytes);
    }
  }
}

// `made` gets the values, if the host has to make them.
absl::StatusOr<Operand> TakeValues(Caller& caller, const v1::CreateMatrixRequest& request,
                                   const Matrix& matrix, Random& random, Program& program,
                                   std::vector<char>& made) {
  const MatrixSpec& spec = matrix.spec;
  if (request.has_values()) {
    WINNOW_RETURN_IF_ERROR(matrix.CheckValues(request.values()));
    return program.In(request.values(), "values");
  }
  if (!request.has_dense() && !request.random()) {
    const Operand zeros = program.Scratch(matrix.bytes());
    program.Zero(zeros);
    return zeros;
  }
  made.resize(matrix.bytes());
  if (request.random()) {
    for (int64_t i = 0; i < matrix.slots() * spec.block_size(); ++i) {
      cpu::Store({made.data(), spec.dtype}, i, random.Normal());
    }
    return program.In(made);
  }
  WINNOW_RETURN_IF_ERROR(CheckOperand(request.dense(), "dense", spec.dtype,
                                      {spec.height, spec.width}, "[height, width]"));
  WINNOW_ASSIGN_OR_RETURN(const v1::Tensor* dense, caller.OnHost(request.dense(), "dense"));
  ForEachRun(matrix, [&](int64_t to, int64_t from, int64_t bytes) {
    dense->data().copy(&made[to], bytes, from);
  });
  return program.In(made);
}

void Describe(const Matrix& matrix, v1::Matrix& out) {
  v1::MatrixSpec& spec = *out.mutable_spec();
  spec.set_dtype(static_cast<v1::DType>(matrix.spec.dtype));
  spec.set_height(matrix.spec.height);
  spec.set_width(matrix.spec.width);
  spec.set_block_height(matrix.spec.block_height);
  spec.set_block_width(matrix.spec.block_width);
  out.set_slots(matrix.slots());
}

absl::Status Describe(const Index& index, int64_t limit, v1::Tensor& offsets, v1::Tensor& pairs) {
  WINNOW_RETURN_IF_ERROR(
      Allocate(offsets, "offsets", DType::kInt32, {std::ssize(index.rows) + 1}, limit));
  WINNOW_RETURN_IF_ERROR(Allocate(pairs, "pairs", DType::kInt32, {index.pairs, 2}, limit));
  *std::ranges::transform(index.rows, Elements<int>(offsets).begin(), &Row::first_slot).out =
      index.pairs;
  for (int64_t i = 0; int& number : Elements<int>(pairs)) {
    number = index.slots[i % 2 * index.pairs + i / 2];
    ++i;
  }
  return absl::OkStatus();
}

absl::Status Describe(const Matrix& matrix, int64_t limit, v1::MatrixIndex& out) {
  const MatrixSpec& spec = matrix.spec;
  v1::Tensor& mask = *out.mutable_mask();
  v1::Tensor& positions = *out.mutable_positions();
  WINNOW_RETURN_IF_ERROR(
      Allocate(mask, "mask", DType::kUInt8, {spec.rows(), spec.columns()}, limit));
  WINNOW_RETURN_IF_ERROR(
      Allocate(positions, "positions", DType::kInt32, {matrix.slots(), 2}, limit));
  std::ranges::copy(matrix.positions, Elements<Position>(positions).begin());
  for (const auto [row, column] : matrix.positions) {
    Elements<uint8_t>(mask)[int64_t{row} * spec.columns() + column] = 1;
  }
  WINNOW_RETURN_IF_ERROR(
      Describe(matrix.by_row, limit, *out.mutable_row_offsets(), *out.mutable_row_pairs()));
  return Describe(matrix.by_column, limit, *out.mutable_column_offsets(),
                  *out.mutable_column_pairs());
}

}  // namespace

absl::Status CreateMatrix(Caller& caller, const v1::CreateMatrixRequest& request,
                          v1::CreateMatrixResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const MatrixSpec spec, MatrixSpec::Parse(request.spec()));
  Random random(request.seed());
  WINNOW_ASSIGN_OR_RETURN(auto positions, ChoosePositions(caller, request, spec, random));
  WINNOW_ASSIGN_OR_RETURN(const auto matrix, Matrix::Create(spec, std::move(positions)));
  Program program(caller, &request.keep());
  std::vector<char> made;
  WINNOW_ASSIGN_OR_RETURN(const Operand values,
                          TakeValues(caller, request, *matrix, random, program, made));
  Describe(*matrix, *response.mutable_matrix());
  program.Store(matrix, matrix->Upload(program, values),
                [&](const Leased& stored) { Report(stored, *response.mutable_matrix()); });
  return program.Run();
}

absl::Status ReadMatrix(Caller& caller, const v1::ReadMatrixRequest& request,
                        v1::ReadMatrixResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const auto found, caller.Find<Matrix>(request.matrix(), "matrix"));
  const Matrix& matrix = *found.about;
  const int64_t limit = caller.options().max_request_bytes;
  Describe(matrix, *response.mutable_matrix());
  Report(found, *response.mutable_matrix());
  if (request.index()) WINNOW_RETURN_IF_ERROR(Describe(matrix, limit, *response.mutable_index()));
  if (!request.values() && !request.dense()) return absl::OkStatus();

  WINNOW_RETURN_IF_ERROR(FetchValues(caller, found, *response.mutable_values()));
  if (request.dense()) {
    v1::Tensor& dense = *response.mutable_dense();
    const MatrixSpec& spec = matrix.spec;
    WINNOW_RETURN_IF_ERROR(Allocate(dense, "dense", spec.dtype, {spec.height, spec.width}, limit));
    ForEachRun(matrix, [&](int64_t from, int64_t to, int64_t bytes) {
      response.values().data().copy(&Elements<char>(dense)[to], bytes, from);
    });
  }
  if (!request.values()) response.clear_values();
  return absl::OkStatus();
}

absl::Status WriteMatrix(Caller& caller, const v1::WriteMatrixRequest& request,
                         v1::WriteMatrixResponse& /*response*/) {
  WINNOW_ASSIGN_OR_RETURN(const auto found, caller.Find<Matrix>(request.matrix(), "matrix"));
  WINNOW_RETURN_IF_ERROR(found.about->CheckValues(request.values()));
  Program program(caller);
  ReplaceValues(program, found, program.In(request.values(), "values"));
  return program.Run();
}

}  // namespace winnow::ops
