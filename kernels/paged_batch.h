// A planned batch, as every kernel receives it.
#pragma once

#include <limits>

#include "kernels/planner.h"

namespace winnow {

struct PagedBatch {
  // A plan with this many rows is for no tensors at all.
  static constexpr int kMalformed = std::numeric_limits<int>::max();

  PagePool pool;
  Tiling tiling;
  Operands operands;  // For the descriptors that have none of their own.
  int rows;           // Of the call. Those that the plan does not have are padding.

  // The plan.
  const int* tables;
  const PlannedWrite* writes;
  int write_count;
  const QueryRun* runs;
  int run_count;
  const Work* planned;

  float* partials;  // [partials, kv_heads, PartialFloats()]

  constexpr const Geometry& geometry() const { return pool.geometry; }
  constexpr int q_heads() const { return tiling.heads_per_kv * geometry().kv_heads; }

  // If the plan has rows that the tensors lack, no work is done and all output is NaN.
  constexpr bool sound() const { return planned->rows <= rows; }
  constexpr Work work() const { return sound() ? *planned : Work{}; }

  constexpr const Operands& OperandsOf(const Descriptor& d) const {
    return d.operands == nullptr ? operands : *d.operands;
  }
  constexpr PageTables TablesOf(const Descriptor& d) const {
    return {tables + d.kv_table, tables + d.representation_table};
  }
  constexpr ReadLists ListOf(const Descriptor& d, int nth, int kv_head) const {
    return OperandsOf(d).lists.of(d.first_row + nth, geometry().kv_heads, kv_head);
  }

  // For a band of this number in the run's sequence. Operands of its own have only its bands'
  // lists.
  constexpr BandLists ListOfBand(const QueryRun& run, int number, int kv_head) const {
    const int first = run.operands == nullptr ? run.before.bands : 0;
    return OperandsOf(run).bands.of(first + number - run.Bands().begin, geometry().kv_heads,
                                    kv_head);
  }

  // Those of a token's list, or null if all are 1.
  constexpr const float* WeightsOf(const Descriptor& d, int nth, int kv_head) const {
    if (!d.sampled()) return nullptr;
    const Operands& own = OperandsOf(d);
    return own.draws.weights + (ListOf(d, nth, kv_head).indices - own.lists.indices);
  }

  // A partial result is a weighted mean of values, then the log of its mass, then padding.
  static constexpr int PartialFloats(const Geometry& g) { return g.value_dim + 4; }
  // Those of one column follow each other, split by split.
  constexpr float* Partial(const QueryRun& run, int column, int kv_head, int split) const {
    const int kv_heads = geometry().kv_heads;
    const int first = run.before.partials * kv_heads + (column * kv_heads + kv_head) * run.splits;
    return partials + (first + split) * PartialFloats(geometry());
  }
};

// Finds which run or write holds the `index`th of some kind of work. `Search::Last(count, holds)`
// returns the last index below `count` for which `holds`, given that it holds for all before it.
template <typename Search>
struct Finder {
  template <typename Count>
  WINNOW_ANYWHERE static const QueryRun& Run(const PagedBatch& batch, Count Work::* kind,
                                             std::type_identity_t<Count> index) {
    return batch.runs[Search::Last(batch.run_count,
                                   [&](int i) { return batch.runs[i].before.*kind <= index; })];
  }
  WINNOW_ANYWHERE static const QueryRun& RunOfTask(const PagedBatch& batch, Width width, int task) {
    return batch.runs[Search::Last(
        batch.run_count, [&](int i) { return batch.runs[i].before.tasks[width] <= task; })];
  }
  WINNOW_ANYWHERE static const PlannedWrite& Write(const PagedBatch& batch,
                                                   int PlannedWrite::* before, int index) {
    return batch.writes[Search::Last(batch.write_count,
                                     [&](int i) { return batch.writes[i].*before <= index; })];
  }
};

struct BinarySearch {
  template <typename Predicate>
  WINNOW_ANYWHERE static int Last(int count, const Predicate& holds) {
    int last = 0;
    for (int left = count; left > 1; left -= left / 2) {
      if (holds(last + left / 2)) last += left / 2;
    }
    return last;
  }
};

using Find = Finder<BinarySearch>;

}  // namespace winnow
