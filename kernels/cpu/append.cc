#include "kernels/cpu/cpu.h"
#include "kernels/cpu/primitives/rows.h"

namespace winnow::cpu {
namespace {

// Fewer tokens than this take less time than waking the other threads.
constexpr int kParallelTokens = 64;

void AppendPiece(const PagedBatch& batch, int piece, int head) {
  const Geometry& g = batch.geometry();
  const PlannedWrite& write = Find::Write(batch, &PlannedWrite::pieces_before, piece);
  const Operands& operands = batch.OperandsOf(write);
  const PageTables tables = batch.TablesOf(write);
  const Range positions = write.Piece(g, piece);
  for (int position = positions.begin; position < positions.end; ++position) {
    const StoredToken token = batch.pool.Token(tables, head, position);
    const int row = write.first_row + position - write.position;
    Stow(token.key, g.dtype, operands.k.at(row, head));
    if (!g.value_in_key) Stow(token.value, g.dtype, operands.v.at(row, head));
  }
}

}  // namespace

void Append(const PagedBatch& batch) {
  int64_t tokens = 0;
  for (const PlannedWrite& write : std::span(batch.writes, batch.sound() ? batch.write_count : 0)) {
    tokens += write.tokens;
  }
  const Work work = batch.work();
  const int kv_heads = batch.geometry().kv_heads;
#pragma omp parallel if (tokens >= kParallelTokens)
  {
#pragma omp for collapse(2) schedule(dynamic)
    for (int piece = 0; piece < work.pieces; ++piece) {
      for (int head = 0; head < kv_heads; ++head) AppendPiece(batch, piece, head);
    }
#pragma omp for collapse(2) schedule(dynamic)
    for (int unit = 0; unit < work.units; ++unit) {
      for (int head = 0; head < kv_heads; ++head) Represent(batch, unit, head);
    }
  }
}

}  // namespace winnow::cpu
