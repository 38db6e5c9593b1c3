// One task of attention, and where its results go. planner.h defines the terms.
#pragma once

#include "kernels/paged_batch.h"

namespace winnow {

struct AttentionTask {
  QueryRun run;
  int first_column;  // Counted from the run's first.
  int columns;
  int split;
  Range seen_by_any;  // Positions.
  Range seen_by_all;
  // Positions too if it reads everything. Otherwise the tokens of the list, one after another.
  Range slots;
  ReadLists list;  // Null if it reads everything.
  int shift;       // log2 of the slots in an entry of that.
  int skipped;     // In sparse prefill: by how much its last slots fall short of their positions.

  // A run's tasks begin with its last tile, which is the longest. The short ones then fill the gaps
  // at the end.
  static constexpr AttentionTask Of(const PagedBatch& batch, const QueryRun& run, int index,
                                    int kv_head) {
    const Tiling& tiling = batch.tiling;
    const int heads_per_kv = tiling.heads_per_kv;
    const int most_columns = tiling.kernels[run.width].tile_columns;
    index -= run.before.tasks[run.width];
    const int tile = run.Tiles(tiling) - 1 - index / run.splits;

    const Range whole = run.Columns(heads_per_kv);
    Range columns = whole.within(whole.begin / most_columns + tile, most_columns);
    columns = {columns.begin - whole.begin, columns.end - whole.begin};
    if (run.listed()) {
      const int per_token = tiling.TilesPerToken(run.width);
      const int first = tile / per_token * heads_per_kv;
      const Range heads = Range{0, heads_per_kv}.within(tile % per_token, most_columns);
      columns = {first + heads.begin, first + heads.end};
    }
    const Range tokens = columns.pieces(heads_per_kv);
    const Range seen = run.SeenByAny(tokens);
    const Geometry& g = batch.geometry();
    Range all = {seen.begin / kSlotAlignment * kSlotAlignment, seen.end};
    ReadLists list;
    int skipped = 0;
    if (run.listed()) {
      list = batch.ListOf(run, tokens.begin, kv_head);
      all = {0, run.ListSize(g, tokens.begin) << run.ListShift(g)};
    } else if (run.banded()) {
      const BandLists own = batch.ListOfBand(run, (seen.end - 1) / kBandTokens, kv_head);
      list = {own.groups, own.pages, own.width};
      skipped = *own.skipped;
      all.end -= skipped;
    }

    const int split = index % run.splits;
    const int length = RoundUp(CeilDiv(all.size(), run.splits), kSlotAlignment);
    const int begin = all.begin + split * length;
    const Range slots = {begin, std::max(begin, std::min(begin + length, all.end))};
    return {run,    columns.begin, columns.size(),
            split,  seen,          run.SeenByAll(tokens),
            slots,  list,          run.banded() ? kGroupShift : run.ListShift(g),
            skipped};
  }
};

// One query head of one token.
struct Column {
  const Operands& operands;
  int nth;  // The token, within its run.
  int row;
  int q_head;
  int q_heads;

  // `column` counts from the run's first.
  static constexpr Column Of(const PagedBatch& batch, const QueryRun& run, int column,
                             int kv_head) {
    const int heads_per_kv = batch.tiling.heads_per_kv;
    return {batch.OperandsOf(run), column / heads_per_kv, run.first_row + column / heads_per_kv,
            kv_head * heads_per_kv + column % heads_per_kv, batch.q_heads()};
  }

  constexpr Address q() const { return operands.q.at(row, q_head); }
  constexpr Address output() const { return operands.output.at(row, q_head); }
  constexpr float* lse() const { return operands.lse + int64_t{row} * q_heads + q_head; }
  constexpr float sink_logit() const {
    return operands.sink_logits == nullptr ? -std::numeric_limits<float>::infinity()
                                           : operands.sink_logits[q_head];
  }
};

}  // namespace winnow
