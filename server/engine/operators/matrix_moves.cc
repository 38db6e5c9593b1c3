// Changing where a matrix has its blocks, as sparse training does.
#include <cmath>

#include "kernels/cpu/element.h"
#include "kernels/rank.h"
#include "server/engine/operators/matrix.h"
#include "server/engine/operators/operators.h"
#include "server/engine/operators/pairs.h"

namespace winnow::ops {
namespace {

Values ValuesIn(v1::Tensor& tensor) { return {Elements(tensor).data(), DTypeOf(tensor)}; }

// A block's squared norm is its product with itself, so the pattern is a diagonal.
absl::Status Measure(Caller& caller, const Found<Matrix>& found, v1::Tensor& norms) {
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
  v1::Tensor norms;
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

absl::Status BlockNorm(Caller& caller, const v1::BlockNormRequest& request,
                       v1::BlockNormResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const auto found, caller.Find<Matrix>(request.matrix(), "matrix"));
  return Measure(caller, found, *response.mutable_norms());
}

absl::Status BlockReplace(Caller& caller, const v1::BlockReplaceRequest& request,
                          v1::BlockReplaceResponse& /*response*/) {
  WINNOW_ASSIGN_OR_RETURN(const auto found, caller.Find<Matrix>(request.matrix(), "matrix"));
  WINNOW_ASSIGN_OR_RETURN(const Indices moves,
                          caller.ReadIndices(request.moves(), "moves", {kAny, 3}, "[n, 3]"));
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

absl::Status Prune(Caller& caller, const v1::PruneRequest& request, v1::PruneResponse& response) {
  WINNOW_RETURN_IF_ERROR(CheckKey(request.idempotency_key()));
  if (!(request.ratio() >= 0 && request.ratio() <= 1)) {
    return Invalid("ratio is %g, and must be from 0 to 1", request.ratio());
  }
  WINNOW_ASSIGN_OR_RETURN(const auto found, caller.Find<Matrix>(request.matrix(), "matrix"));
  const Matrix& old = *found.about;
  const MatrixSpec& spec = old.spec;
  WINNOW_RETURN_IF_ERROR(
      Describe(*response.mutable_stayed(), "stayed", DType::kUInt8, {old.slots()}).status());
  std::string& stayed = *response.mutable_stayed()->mutable_data();
  if (!old.prune_key.empty() && old.prune_key == request.idempotency_key()) {
    stayed = old.prune_reply;
    return absl::OkStatus();
  }
  const auto count = static_cast<int64_t>(static_cast<double>(old.slots()) * request.ratio());
  if (const int64_t free = spec.positions() - old.slots(); count > free) {
    return Unready("ratio is %g, which moves %d blocks, and only %d positions are free",
                   request.ratio(), count, free);
  }

  WINNOW_ASSIGN_OR_RETURN(const std::vector<int> weakest, WeakestSlots(caller, found, count));
  v1::Tensor values;
  WINNOW_RETURN_IF_ERROR(FetchValues(caller, found, values));
  Random random(request.seed());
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
  matrix->prune_key = request.idempotency_key();
  matrix->prune_reply = stayed;
  Program program(caller);
  program.Replace(ValuesOf(program, found), matrix,
                  matrix->Upload(program, program.In(values, "values")));
  return program.Run();
}

}  // namespace winnow::ops
