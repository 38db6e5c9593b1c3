// The planner numbers all the work in a batch, so that a thread block can find its own from its
// index. It runs on the device for `paged::Plan`, and on the host for the server.
//
// A *column* is one query head of one token, among those that share a KV head. A *tile* is a set of
// columns that read the same keys: some of one token's, or, if they read everything, those of
// several neighbouring tokens. A long tile is *split* along its keys into several *tasks*, which
// leave partial results to be merged.
#pragma once

#include <array>

#include "kernels/descriptor.h"

namespace winnow {

// Splits begin at multiples of this many slots, where a *slot* holds one key of a tile.
inline constexpr int kSlotAlignment = 64;

// A back end may have an attention kernel for few columns, and another for many.
enum Width : uint8_t { kNarrow, kWide };

// How a back end wants attention cut up. It changes no result beyond rounding.
struct Tiling {
  struct Kernel {
    int tile_columns;
    int target_tasks;  // Per KV head. Tiles are split until there are about this many.
  };

  int heads_per_kv;  // How many query heads share a KV head.
  std::array<Kernel, 2> kernels;
  int narrow_columns;  // The most columns that share keys and still go to the narrow kernel.
  int least_slots;     // The least average length of a split.
  int bundle_tokens;   // Neighbouring tokens that are scored in one pass over the representations.
  bool fuses = false;  // Whether one kernel can draw and attend. See Bounds::fused.

  constexpr Width WidthFor(int64_t columns) const {
    return columns > narrow_columns ? kWide : kNarrow;
  }
  constexpr int TilesPerToken(Width width) const {
    return CeilDiv(heads_per_kv, kernels[width].tile_columns);
  }
};

// Amounts of work. All but the first two are per KV head.
struct Work {
  int rows = 0;    // Query tokens.
  int scored = 0;  // Those of them that score blocks or sample.
  int pieces = 0;  // To append, and the units that they complete.
  int units = 0;
  int bands = 0;   // Of queries, in sparse prefill.
  int merged = 0;  // Columns that are split, and their partial results.
  int partials = 0;
  std::array<int, 2> tasks = {};  // By Width.
  int64_t spans = 0;              // To score, counted once for each bundle of tokens.

  constexpr Work operator+(const Work& b) const {
    return {rows + b.rows,         scored + b.scored,
            pieces + b.pieces,     units + b.units,
            bands + b.bands,       merged + b.merged,
            partials + b.partials, {tasks[0] + b.tasks[0], tasks[1] + b.tasks[1]},
            spans + b.spans};
  }
};

// Tokens to append.
struct PlannedWrite : Descriptor {
  int pieces_before = 0;
  int units_before = 0;

  // The positions in one of its pieces, which are numbered through the whole batch.
  constexpr Range Piece(const Geometry& g, int piece) const {
    const int first = position / g.piece_tokens();
    return positions().within(first + piece - pieces_before, g.piece_tokens());
  }
  // Likewise, which of its sequence's units one of them is.
  constexpr int Unit(const Geometry& g, int unit) const {
    return position / g.unit_tokens() + unit - units_before;
  }
};

// Query tokens that all read in the same way. A descriptor becomes two such *runs*: the tokens
// whose context is within the budget, and the rest. Either may be empty.
struct QueryRun : Descriptor {
  Work before;  // In all earlier runs.
  int splits = 1;
  Width width = kNarrow;

  constexpr Range Bands() const { return positions().pieces(kBandTokens); }
  // Tiles that are shared by tokens are cut from this range, so that none lies in two bands.
  constexpr Range Columns(int heads_per_kv) const {
    const int first = banded() ? position % kBandTokens : 0;
    return {first * heads_per_kv, (first + tokens) * heads_per_kv};
  }
  constexpr int Tiles(const Tiling& tiling) const {
    if (!attends() || tokens == 0) return 0;
    return listed()
               ? tokens * tiling.TilesPerToken(width)
               : Columns(tiling.heads_per_kv).pieces(tiling.kernels[width].tile_columns).size();
  }
  // About the most that one tile has.
  constexpr int Slots(const Geometry& g) const {
    return listed() ? ListSize(g, tokens - 1) << ListShift(g) : View(tokens - 1).size();
  }
  // The blocks that compete for any of its tokens, and the spans that hold them.
  constexpr Range Candidates(const Geometry& g) const {
    return selector.Candidates(g, SeenByAny({0, tokens}));
  }
  constexpr Range Spans(const Geometry& g) const {
    return selector.samples ? Range{} : g.SpansOf(Candidates(g));
  }
};

struct Planner {
  Geometry geometry;
  Tiling tiling;

  // `scan(count, value, emit)` calls `emit(i, sum of value(j) for j < i)` for each i, and returns
  // the whole sum. All the threads that it uses call this together.
  template <typename Scan>
  WINNOW_ANYWHERE Work PlanWrites(const Scan& scan, const Descriptor* descriptors, int count,
                                  PlannedWrite* writes) const {
    const auto measure = [&](int i) {
      const Descriptor& write = descriptors[i];
      if (!write.attends() || write.tokens == 0) return Work{};
      const Range pieces = write.positions().pieces(geometry.piece_tokens());
      return Work{.pieces = write.stored ? 0 : pieces.size(),
                  .units = geometry.UnitsCompletedBy(write.positions()).size()};
    };
    return scan(count, measure, [&](int i, const Work& before) {
      writes[i] = {descriptors[i], before.pieces, before.units};
    });
  }

  // There are twice as many runs as descriptors.
  template <typename Scan>
  WINNOW_ANYWHERE Work PlanQueries(const Scan& scan, const Descriptor* descriptors, int count,
                                   QueryRun* runs) const {
    const SlotCounts all = scan(
        2 * count, [&](int i) { return CountSlots(runs[i] = Cut(descriptors[i / 2], i % 2)); },
        [](int, SlotCounts) {});
    return scan(
        2 * count, [&](int i) { return Split(runs[i], all); },
        [&](int i, const Work& before) { runs[i].before = before; });
  }

 private:
  struct SlotCounts {
    std::array<int64_t, 2> of = {};  // By Width.

    constexpr SlotCounts operator+(SlotCounts b) const {
      return {of[0] + b.of[0], of[1] + b.of[1]};
    }
  };

  // How many of its first tokens see no more than the budget.
  static constexpr int ExactTokens(const Descriptor& d) {
    if (d.reads != Reads::kSelected) return 0;
    const int most =
        d.selector.prefill_mass > 0 ? Prefill::kExactTokens : d.selector.exact_tokens();
    if (d.window > 0 && d.window <= most) return d.tokens;
    if (!d.causal) return d.position < most ? d.tokens : 0;
    return std::clamp(most - d.position, 0, d.tokens);
  }

  constexpr QueryRun Cut(const Descriptor& descriptor, int half) const {
    QueryRun run = {descriptor};
    const int exact = ExactTokens(descriptor);
    if (half == 0) {
      run.tokens = exact;
      run.reads = Reads::kAll;
    } else {
      run.first_row += exact;
      run.tokens -= exact;
      run.position += run.causal ? exact : 0;
      if (run.reads == Reads::kSelected && run.selector.prefill_mass > 0) run.reads = Reads::kBands;
    }
    run.width = tiling.WidthFor(int64_t{run.listed() ? 1 : run.tokens} * tiling.heads_per_kv);
    return run;
  }

  constexpr SlotCounts CountSlots(const QueryRun& run) const {
    const int tiles = run.Tiles(tiling);
    const int64_t slots = tiles > 0 ? int64_t{tiles} * run.Slots(geometry) : 0;
    return run.width == kNarrow ? SlotCounts{slots, 0} : SlotCounts{0, slots};
  }

  // Each tile gets its share of the tasks, rounded down so that they all run in one wave.
  constexpr Work Split(QueryRun& run, const SlotCounts& all) const {
    Work work = {.rows = run.tokens};
    if (run.tokens == 0) return work;
    if (run.scored()) {
      work.scored = run.tokens;
      work.spans = int64_t{CeilDiv(run.tokens, tiling.bundle_tokens)} * run.Spans(geometry).size();
    }
    if (run.banded()) work.bands = run.Bands().size();
    if (!run.attends()) return work;

    const int slots = run.Slots(geometry);
    const int64_t share = int64_t{slots} * tiling.kernels[run.width].target_tasks /
                          std::max<int64_t>(1, all.of[run.width]);
    if (const int wanted = std::min<int64_t>(share, slots / tiling.least_slots); wanted > 1) {
      run.splits = CeilDiv(slots, RoundUp(CeilDiv(slots, wanted), kSlotAlignment));
      work.merged = run.tokens * tiling.heads_per_kv;
      work.partials = work.merged * run.splits;
    }
    work.tasks[run.width] = run.Tiles(tiling) * run.splits;
    return work;
  }
};

// The planner's scan, for one thread.
struct SerialScan {
  auto operator()(int count, const auto& value, const auto& emit) const {
    decltype(value(0)) sum{};
    for (int i = 0; i < count; ++i) {
      const auto own = value(i);
      emit(i, sum);
      sum = sum + own;
    }
    return sum;
  }
};

}  // namespace winnow
