// What attention and selection leave unwritten in a row: the output of a token that attends over
// nothing, and the rest of the lists that are reported.
#pragma once

#include <limits>

#include "kernels/paged_batch.h"

namespace winnow {

// For the `index`th row of a batch. It does every `step`th part of the work, from the `first` on.
template <typename Find>
WINNOW_ANYWHERE void FillLeftovers(const PagedBatch& batch, int index, int first, int step) {
  const Geometry& g = batch.geometry();
  Descriptor run = {.first_row = index, .reads = batch.sound() ? Reads::kPadding : Reads::kInvalid};
  int nth = 0;
  const QueryRun* found = nullptr;
  if (index < batch.work().rows) {
    found = &Find::Run(batch, &Work::rows, index);
    run = *found;
    nth = index - found->before.rows;
  }
  const Operands& operands = batch.OperandsOf(run);
  const int row = run.first_row + nth;

  if (run.reads == Reads::kPadding || run.reads == Reads::kInvalid) {
    using Float = std::numeric_limits<float>;
    const bool invalid = run.reads == Reads::kInvalid;
    const int words = g.value_bytes() / 4;
    for (int i = first; i < batch.q_heads() * words; i += step) {
      // With all bits set, a word is NaN in every dtype.
      reinterpret_cast<int*>(operands.output.at(row, i / words))[i % words] = invalid ? -1 : 0;
    }
    for (int head = first; head < batch.q_heads(); head += step) {
      operands.lse[int64_t{row} * batch.q_heads() + head] =
          invalid ? Float::quiet_NaN() : -Float::infinity();
    }
  }

  if (!operands.reports_lists) return;
  // Lists of tokens come with weights, and those of blocks without.
  float* weights = operands.draws.weights;
  const int entry_tokens = weights != nullptr ? 1 : g.block_size;
  const Range all = run.View(nth).pieces(entry_tokens);
  for (int head = 0; head < g.kv_heads; ++head) {
    BandLists band;
    int count = run.reads == Reads::kAll ? all.size() : 0;
    if (run.banded()) {
      band = batch.ListOfBand(*found, (run.position + nth) / kBandTokens, head);
      count = all.size() - *band.skipped / entry_tokens;
    }
    const auto entry = [&](int i) {
      if (!run.banded()) return all.begin + i;
      const int slot = i * entry_tokens;
      return (band.groups[slot / kGroupTokens] * kGroupTokens + slot % kGroupTokens) / entry_tokens;
    };
    const ReadLists list = batch.ListOf(run, nth, head);
    for (int i = (run.listed() ? run.ListSize(g, nth) : 0) + first; i < list.width; i += step) {
      list.indices[i] = i < count ? entry(i) : -1;
      if (weights != nullptr) weights[list.indices - operands.lists.indices + i] = i < count;
    }
  }
}

}  // namespace winnow
