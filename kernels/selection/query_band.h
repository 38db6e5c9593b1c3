// One KV head of a band of queries, and the choice of what it reads. bands.h defines the terms.
#pragma once

#include "kernels/fp8.h"
#include "kernels/paged_batch.h"

namespace winnow {

// Its *columns* are its probes' query heads, probe after probe for each head.
struct QueryBand {
  const PagedBatch& batch;
  const QueryRun& run;
  int number;  // Among the sequence's bands.
  int kv_head;

  // For the batch's `index`th band, which is in this run.
  static constexpr QueryBand Of(const PagedBatch& batch, const QueryRun& run, int index,
                                int kv_head) {
    return {batch, run, run.Bands().begin + index - run.before.bands, kv_head};
  }

  constexpr Range queries() const { return run.positions().within(number, kBandTokens); }
  constexpr int columns() const { return kBandProbes * batch.tiling.heads_per_kv; }
  constexpr int position(int column) const {
    return ProbePosition(queries(), column % kBandProbes);
  }
  constexpr const std::byte* q(int column) const {
    return batch.OperandsOf(run).q.at(run.first_row + position(column) - run.position,
                                      kv_head * batch.tiling.heads_per_kv + column / kBandProbes);
  }

  // Fills its list, given each band's share of the probes' attention, summed over the columns. It
  // leaves out the smallest for as long as enough remains, and none that is NaN.
  //
  // By a team of threads, whose members are numbered from `first()` up to `kSize`. `Sum(x)` is over
  // them all, and `Before(b)` counts the earlier ones for which b holds.
  template <typename Team>
  WINNOW_ANYWHERE void Choose(const Team& team, const float* shares) const {
    const Range candidates = {1, number - 1};
    const float spare = (1 - run.selector.prefill_mass) * static_cast<float>(columns());
    // Positive floats order as their bits do.
    uint32_t bar = 0;
    for (uint32_t bit = 1U << 30; bit > 0; bit /= 2) {
      float below = 0;
      for (int i = candidates.begin + team.first(); i < candidates.end; i += Team::kSize) {
        below += fp8::Bits(shares[i]) < (bar | bit) ? shares[i] : 0;
      }
      if (team.Sum(below) <= spare) bar |= bit;
    }

    const BandLists list = batch.ListOfBand(run, number, kv_head);
    const int groups = CeilDiv(queries().end, kGroupTokens);
    int listed = 0;
    for (int first = 0; first < groups; first += Team::kSize) {
      const int group = first + team.first();
      const int band = group * kGroupTokens / kBandTokens;
      const bool read =
          group < groups && !(candidates.contains(band) && fp8::Bits(shares[band]) < bar);
      if (const int entry = listed + team.Before(read); read) {
        list.groups[entry] = group;
        list.pages[entry] = batch.pool.PageOf(batch.TablesOf(run), group * kGroupTokens);
      }
      listed += team.Sum(int{read});
    }
    if (team.first() == 0) *list.skipped = (groups - listed) * kGroupTokens;
  }
};

}  // namespace winnow
