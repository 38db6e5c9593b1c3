// Making a matrix, and reading and writing what it holds.
#include "kernels/cpu/operators/values.h"
#include "server/engine/operators/matrix.h"
#include "server/engine/operators/operators.h"

namespace winnow::ops {
namespace {

absl::Status TakeRoomForSlots(const Caller& caller, const MatrixSpec& spec, int64_t slots) {
  constexpr int64_t kIndexBytes = 48;  // At its peak, while it is made.
  WINNOW_RETURN_IF_ERROR(caller.CheckRoom("the matrix", slots * spec.block_bytes()));
  WINNOW_RETURN_IF_ERROR(CheckRange("the number of slots", slots, 0, kMaxCount / 2));
  return caller.memory().Add((slots + spec.rows() + spec.columns()) * kIndexBytes);
}

absl::StatusOr<std::vector<Position>> ChoosePositions(Caller& caller, const MatrixSource& source,
                                                      const MatrixSpec& spec, Random& random) {
  std::vector<Position> positions;
  if (source.positions) {
    WINNOW_ASSIGN_OR_RETURN(
        const Indices indices,
        caller.ReadIndices(*source.positions, "positions", {kAny, 2}, "[slots, 2]"));
    WINNOW_RETURN_IF_ERROR(TakeRoomForSlots(caller, spec, indices.size() / 2));
    for (int64_t i = 0; i < indices.size(); i += 2) {
      WINNOW_ASSIGN_OR_RETURN(positions.emplace_back(), spec.ReadPosition(indices, "positions", i));
    }
    if (!source.values) std::ranges::sort(positions);
  } else if (source.mask) {
    WINNOW_RETURN_IF_ERROR(CheckShape(*source.mask, "mask", {spec.rows(), spec.columns()},
                                      "[height / block_height, width / block_width]"));
    WINNOW_ASSIGN_OR_RETURN(const auto flags, caller.ReadFlags(*source.mask, "mask"));
    WINNOW_RETURN_IF_ERROR(TakeRoomForSlots(caller, spec, std::ranges::count(flags, 1)));
    for (int64_t i = 0; i < std::ssize(flags); ++i) {
      if (flags[i] != 0) positions.emplace_back(i / spec.columns(), i % spec.columns());
    }
  } else {
    const int64_t count = source.count.value_or(spec.positions());
    WINNOW_RETURN_IF_ERROR(CheckRange("count", count, 0, spec.positions()));
    WINNOW_RETURN_IF_ERROR(TakeRoomForSlots(caller, spec, count));
    positions = spec.ChooseFree({}, count, random);
  }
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
absl::StatusOr<Operand> TakeValues(Caller& caller, const MatrixSource& source, const Matrix& matrix,
                                   Random& random, Program& program, std::vector<char>& made) {
  const MatrixSpec& spec = matrix.spec;
  if (source.values) {
    WINNOW_RETURN_IF_ERROR(matrix.CheckValues(*source.values));
    return program.In(*source.values, "values");
  }
  if (!source.dense && !source.random) {
    const Operand zeros = program.Scratch(matrix.bytes());
    program.Zero(zeros);
    return zeros;
  }
  WINNOW_RETURN_IF_ERROR(caller.memory().Add(matrix.bytes()));
  made.resize(matrix.bytes());
  if (source.random) {
    for (int64_t i = 0; i < matrix.slots() * spec.block_size(); ++i) {
      cpu::Store({made.data(), spec.dtype}, i, random.Normal());
    }
    return program.In(made);
  }
  WINNOW_RETURN_IF_ERROR(CheckOperand(*source.dense, "dense", spec.dtype, {spec.height, spec.width},
                                      "[height, width]"));
  WINNOW_ASSIGN_OR_RETURN(const InputTensor dense, caller.OnHost(*source.dense, "dense"));
  ForEachRun(matrix, [&](int64_t to, int64_t from, int64_t bytes) {
    dense.data.copy(&made[to], bytes, from);
  });
  return program.In(made);
}

absl::Status Describe(const Index& index, RequestMemory& memory, Tensor& offsets, Tensor& pairs) {
  WINNOW_RETURN_IF_ERROR(
      Allocate(offsets, "offsets", DType::kInt32, {std::ssize(index.rows) + 1}, memory));
  WINNOW_RETURN_IF_ERROR(Allocate(pairs, "pairs", DType::kInt32, {index.pairs, 2}, memory));
  *std::ranges::transform(index.rows, Elements<int>(offsets).begin(), &Row::first_slot).out =
      index.pairs;
  for (int64_t i = 0; int& number : Elements<int>(pairs)) {
    number = index.slots[i % 2 * index.pairs + i / 2];
    ++i;
  }
  return absl::OkStatus();
}

absl::Status Describe(const Matrix& matrix, RequestMemory& memory, BlockIndex& out) {
  const MatrixSpec& spec = matrix.spec;
  WINNOW_RETURN_IF_ERROR(
      Allocate(out.mask, "mask", DType::kUInt8, {spec.rows(), spec.columns()}, memory));
  WINNOW_RETURN_IF_ERROR(
      Allocate(out.positions, "positions", DType::kInt32, {matrix.slots(), 2}, memory));
  std::ranges::copy(matrix.positions, Elements<Position>(out.positions).begin());
  for (const auto [row, column] : matrix.positions) {
    Elements<uint8_t>(out.mask)[int64_t{row} * spec.columns() + column] = 1;
  }
  WINNOW_RETURN_IF_ERROR(Describe(matrix.by_row, memory, out.row_offsets, out.row_pairs));
  return Describe(matrix.by_column, memory, out.column_offsets, out.column_pairs);
}

}  // namespace

absl::Status CreateMatrix(Caller& caller, const MatrixSpec& spec, const MatrixSource& source,
                          MatrixInfo& info) {
  Random random(source.seed);
  WINNOW_ASSIGN_OR_RETURN(auto positions, ChoosePositions(caller, source, spec, random));
  WINNOW_ASSIGN_OR_RETURN(const auto matrix, Matrix::Create(spec, std::move(positions)));
  Program program(caller, caller.keep().value_or(Keep()));
  std::vector<char> made;
  WINNOW_ASSIGN_OR_RETURN(const Operand values,
                          TakeValues(caller, source, *matrix, random, program, made));
  info = {.spec = spec, .slots = matrix->slots()};
  program.Store(matrix, matrix->Upload(program, values), info.receipt);
  return program.Run();
}

absl::Status ReadMatrix(Caller& caller, absl::string_view handle, MatrixInfo& info,
                        BlockIndex* index, Output* values, Output* dense) {
  WINNOW_ASSIGN_OR_RETURN(const auto found, caller.Find<Matrix>(handle, "matrix"));
  const Matrix& matrix = *found.about;
  const MatrixSpec& spec = matrix.spec;
  RequestMemory& memory = caller.memory();
  info = {{found.handle, found.lease}, spec, matrix.slots(), found.version};
  if (index != nullptr) WINNOW_RETURN_IF_ERROR(Describe(matrix, memory, *index));
  if (values == nullptr && dense == nullptr) return absl::OkStatus();

  Output blocks;
  WINNOW_RETURN_IF_ERROR(FetchValues(caller, found, blocks));
  if (dense != nullptr) {
    WINNOW_RETURN_IF_ERROR(
        Allocate(dense->tensor, "dense", spec.dtype, {spec.height, spec.width}, memory));
    ForEachRun(matrix, [&](int64_t from, int64_t to, int64_t bytes) {
      blocks.tensor.bytes.copy(&dense->tensor.bytes[to], bytes, from);
    });
  }
  if (values != nullptr) *values = std::move(blocks);
  return absl::OkStatus();
}

absl::Status WriteMatrix(Caller& caller, absl::string_view handle, const InputTensor& values) {
  WINNOW_ASSIGN_OR_RETURN(const auto found, FindMatrixToChange(caller, handle));
  WINNOW_RETURN_IF_ERROR(found.about->CheckValues(values));
  Program program(caller);
  ReplaceValues(program, found, program.In(values, "values"));
  return program.Run();
}

}  // namespace winnow::ops
