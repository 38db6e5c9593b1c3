#include "server/engine/operators/matrix.h"

#include <bit>

#include "absl/container/btree_set.h"

namespace winnow::ops {
namespace {

absl::Status CheckSide(const std::string& field, int64_t size, int64_t block) {
  if (block < 16 || block > 128 || !std::has_single_bit(static_cast<uint64_t>(block))) {
    return Invalid("block_%s is %d, and must be 16, 32, 64 or 128", field, block);
  }
  if (size >= block && size <= kMaxDim && size % block == 0) return absl::OkStatus();
  return Invalid("%s is %d, and must be a multiple of block_%s from %d to %d", field, size, field,
                 block, kMaxDim);
}

}  // namespace

absl::StatusOr<MatrixSpec> MatrixSpec::Parse(int dtype, int64_t height, int64_t width,
                                             int64_t block_height, int64_t block_width) {
  if (dtype < 1 || dtype > static_cast<int>(DType::kFloat64)) {
    return Invalid("dtype is %d, and must be that of float16, bfloat16, float32 or float64", dtype);
  }
  WINNOW_RETURN_IF_ERROR(CheckSide("height", height, block_height));
  WINNOW_RETURN_IF_ERROR(CheckSide("width", width, block_width));
  return MatrixSpec{static_cast<DType>(dtype), static_cast<int>(height), static_cast<int>(width),
                    static_cast<int>(block_height), static_cast<int>(block_width)};
}

absl::StatusOr<Position> MatrixSpec::ReadPosition(const Indices& indices, absl::string_view field,
                                                  int64_t i) const {
  for (const auto& [at, count] : {std::pair(i, rows()), std::pair(i + 1, columns())}) {
    if (indices[at] >= 0 && indices[at] < count) continue;
    return CheckRange(indices.Name(field, at), indices[at], 0, count - 1);
  }
  return Position{static_cast<int>(indices[i]), static_cast<int>(indices[i + 1])};
}

// Floyd's algorithm draws ranks among the free positions, however many of those there are.
std::vector<Position> MatrixSpec::ChooseFree(std::vector<Position> taken, int64_t count,
                                             Random& random) const {
  const int64_t free = positions() - std::ssize(taken);
  absl::btree_set<int64_t> ranks;
  for (int64_t last = free - count; last < free; ++last) {
    if (!ranks.insert(static_cast<int64_t>(random.Bits() % (last + 1))).second) ranks.insert(last);
  }

  std::ranges::sort(taken);
  const auto at = [&](int64_t number) {
    return Position{static_cast<int>(number / columns()), static_cast<int>(number % columns())};
  };
  std::vector<Position> chosen;
  for (int64_t skipped = 0; const int64_t rank : ranks) {
    while (skipped < std::ssize(taken) && taken[skipped] <= at(rank + skipped)) ++skipped;
    chosen.push_back(at(rank + skipped));
  }
  return chosen;
}

absl::StatusOr<std::shared_ptr<Matrix>> Matrix::Create(const MatrixSpec& spec,
                                                       std::vector<Position> positions) {
  std::vector<int> order(positions.size());
  std::iota(order.begin(), order.end(), 0);
  const auto position_of = [&](int slot) { return positions[slot]; };
  std::ranges::stable_sort(order, {}, position_of);
  if (const auto same = std::ranges::adjacent_find(order, {}, position_of); same != order.end()) {
    return Invalid("position (%d, %d) would have slots %d and %d, and has room for one",
                   positions[*same].row, positions[*same].column, same[0], same[1]);
  }

  auto matrix = std::make_shared<Matrix>();
  Index& index = matrix->by_row = {.rows = std::vector<Row>(spec.rows()),
                                   .pairs = static_cast<int>(order.size()),
                                   .mapped = true};
  for (const int slot : order) {
    ++index.rows[positions[slot].row].count;
    index.slots.push_back(positions[slot].column);
  }
  index.slots.insert(index.slots.end(), order.begin(), order.end());
  for (int first = 0; Row& row : index.rows) {
    row.first_slot = row.first_entry = std::exchange(first, first + row.count);
  }
  matrix->by_column = index.Transposed(spec.columns());
  matrix->spec = spec;
  matrix->positions = std::move(positions);
  return matrix;
}

absl::Status Matrix::CheckValues(const InputTensor& values) const {
  return CheckOperand(values, "values", spec.dtype, values_shape(),
                      "[slots, block_height, block_width]");
}

std::vector<Operand> Matrix::Upload(Program& program, Operand values) const {
  return {values,
          program.In(positions),
          program.In(by_row.rows),
          program.In(by_row.slots),
          program.In(by_column.rows),
          program.In(by_column.slots)};
}

absl::StatusOr<Found<Matrix>> FindMatrixToChange(Caller& caller, absl::string_view handle) {
  WINNOW_ASSIGN_OR_RETURN(auto found, caller.Find<Matrix>(handle, "matrix"));
  WINNOW_RETURN_IF_ERROR(caller.memory().Add(3 * found.about->host_bytes()));
  return found;
}

absl::Status FetchValues(Caller& caller, const Found<Matrix>& matrix, Output& values) {
  Program program(caller);
  program.Return(ValuesOf(program, matrix), values, "values", matrix.about->spec.dtype,
                 matrix.about->values_shape());
  return program.Run();
}

void ReplaceValues(Program& program, const Found<Matrix>& matrix, Operand values) {
  std::vector<Operand> pages = {values};
  while (pages.size() < Matrix::kPages) pages.push_back(program.In(matrix, std::ssize(pages)));
  // A new StoredInfo tells other calls that what they have read of it is out of date.
  program.Replace(pages[Matrix::kPositions], std::make_shared<Matrix>(*matrix.about), pages);
}

}  // namespace winnow::ops
