// Changing where a matrix has its blocks, as sparse training does.
#include <cmath>

#include "kernels/cpu/operators/values.h"
#include "kernels/selection/rank.h"
#include "server/engine/operators/matrix.h"
#include "server/engine/operators/operators.h"
#include "server/engine/operators/pairs.h"

namespace winnow::ops {
namespace {

Values ValuesIn(Output& output) { return {output.tensor.bytes.data(), output.tensor.dtype}; }

// A block's squared norm is its product with itself, so the pattern is a diagonal.
absl::Status Measure(Caller& caller, const Found<Matrix>& found, Output& norms) {
  const Matrix& matrix = *found.about;
  Layout diagonal;
  diagonal.entries = {matrix.slots()};
  for (Index& index = diagonal.by_query; index.pairs < matrix.slots(); ++index.pairs) {
    index.rows.push_back({index.pairs, index.pairs, 1});
    index.slots.push_back(index.pairs);
  }
  Program program(caller);
  const Pairs pairs(program, std::move(diagonal));
  const Operand blocks = ValuesOf(program, found);
  pairs.Dots({.dtype = matrix.spec.dtype, .dim = matrix.spec.block_size()}, blocks, blocks,
             pairs.Out(norms, "norms", WideOf(matrix.spec.dtype)));
  WINNOW_RETURN_IF_ERROR(program.Run());
  for (int64_t slot = 0; slot < matrix.slots(); ++slot) {
    cpu::Store(ValuesIn(norms), slot, std::sqrt(cpu::Load(ValuesIn(norms), slot)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int>> WeakestSlots(Caller& caller, const Found<Matrix>& found,
                                              int64_t count) {
  Output norms;
  WINNOW_RETURN_IF_ERROR(Measure(caller, found, norms));
  std::vector<int> slots(found.about->slots());
  std::iota(slots.begin(), slots.end(), 0);
  const Values values = ValuesIn(norms);
  std::ranges::stable_sort(slots, {}, [&](int slot) { return RankOf(cpu::Load(values, slot)); });
  slots.resize(count);
  return slots;
}

// About as large as a new linear layer's weights, and never zero in any dtype.
double FreshWeight(const MatrixSpec& spec, Random& random) {
  const double magnitude = std::max(random.Uniform(), 0x1p-8) / std::sqrt(spec.width);
  return random.Bits() % 2 == 0 ? magnitude : -magnitude;
}

}  // namespace

absl::Status BlockNorm(Caller& caller, absl::string_view handle, Output& norms) {
  WINNOW_ASSIGN_OR_RETURN(const auto found, caller.Find<Matrix>(handle, "matrix"));
  return Measure(caller, found, norms);
}

absl::Status BlockReplace(Caller& caller, absl::string_view handle, const InputTensor& table) {
  WINNOW_ASSIGN_OR_RETURN(const auto found, FindMatrixToChange(caller, handle));
  WINNOW_ASSIGN_OR_RETURN(const Indices moves,
                          caller.ReadIndices(table, "moves", {kAny, 3}, "[n, 3]"));
  const Matrix& old = *found.about;
  std::vector<Position> positions = old.positions;
  std::vector<bool> moved(positions.size());
  for (int64_t i = 0; i < moves.size(); i += 3) {
    const int64_t slot = moves[i + 2];
    WINNOW_RETURN_IF_ERROR(CheckRange(moves.Name("moves", i + 2), slot, 0, old.slots() - 1));
    if (moved[slot]) {
      return Invalid("%s is slot %d again, which may move only once", moves.Name("moves", i + 2),
                     slot);
    }
    moved[slot] = true;
    WINNOW_ASSIGN_OR_RETURN(positions[slot], old.spec.ReadPosition(moves, "moves", i));
  }
  WINNOW_ASSIGN_OR_RETURN(const auto matrix, Matrix::Create(old.spec, std::move(positions)));
  matrix->prune_key = old.prune_key;
  matrix->prune_reply = old.prune_reply;
  Program program(caller);
  const Operand values = ValuesOf(program, found);
  program.Replace(values, matrix, matrix->Upload(program, values));
  return program.Run();
}

absl::Status Prune(Caller& caller, absl::string_view handle, double ratio, uint64_t seed,
                   absl::string_view idempotency_key, Output& result) {
  WINNOW_RETURN_IF_ERROR(CheckKey(idempotency_key));
  if (!(ratio >= 0 && ratio <= 1)) return Invalid("ratio is %g, and must be from 0 to 1", ratio);
  WINNOW_ASSIGN_OR_RETURN(const auto found, FindMatrixToChange(caller, handle));
  const Matrix& old = *found.about;
  const MatrixSpec& spec = old.spec;
  WINNOW_RETURN_IF_ERROR(Describe(result.tensor, "stayed", DType::kUInt8, {old.slots()}).status());
  std::string& stayed = result.tensor.bytes;
  if (!old.prune_key.empty() && old.prune_key == idempotency_key) {
    stayed = old.prune_reply;
    return absl::OkStatus();
  }
  const auto count = static_cast<int64_t>(static_cast<double>(old.slots()) * ratio);
  if (const int64_t free = spec.positions() - old.slots(); count > free) {
    return Unready("ratio is %g, which moves %d blocks, and only %d positions are free", ratio,
                   count, free);
  }

  WINNOW_ASSIGN_OR_RETURN(const std::vector<int> weakest, WeakestSlots(caller, found, count));
  Output values;
  WINNOW_RETURN_IF_ERROR(FetchValues(caller, found, values));
  Random random(seed);
  const std::vector<Position> targets = spec.ChooseFree(old.positions, count, random);
  std::vector<Position> positions = old.positions;
  stayed.assign(old.slots(), 1);
  for (int64_t i = 0; const int64_t slot : weakest) {
    positions[slot] = targets[i++];
    stayed[slot] = 0;
    for (int64_t at = slot * spec.block_size(); at < (slot + 1) * spec.block_size(); ++at) {
      cpu::Store(ValuesIn(values), at, FreshWeight(spec, random));
    }
  }

  WINNOW_ASSIGN_OR_RETURN(const auto matrix, Matrix::Create(spec, std::move(positions)));
  matrix->prune_key = std::string(idempotency_key);
  matrix->prune_reply = stayed;
  Program program(caller);
  program.Replace(ValuesOf(program, found), matrix,
                  matrix->Upload(program, program.In(AsInput(values.tensor), "values")));
  return program.Run();
}

}  // namespace winnow::ops
