// A batch as an engine describes it, in tensors on the device, and the plan that is made of it.
#pragma once

#include "kernels/paged_batch.h"

namespace winnow {

// A plan holds no addresses, so its memory can be copied.
struct PlanMemory {
  // Its size is kFixedBytes, and for each sequence kSequenceBytes and a row of the table.
  static constexpr int kFixedBytes = RoundUp(sizeof(Work), 16);
  static constexpr int kSequenceBytes =
      sizeof(Descriptor) + sizeof(PlannedWrite) + 2 * sizeof(QueryRun);

  Work* work;
  Descriptor* descriptors;
  PlannedWrite* writes;
  QueryRun* runs;
  int* tables;  // The entries that are in use, once they have been checked.

  PlanMemory(Address memory, int64_t sequences)
      : work(reinterpret_cast<Work*>(memory)),
        descriptors(reinterpret_cast<Descriptor*>(memory + kFixedBytes)),
        writes(reinterpret_cast<PlannedWrite*>(descriptors + sequences)),
        runs(reinterpret_cast<QueryRun*>(writes + sequences)),
        tables(reinterpret_cast<int*>(runs + 2 * sequences)) {}
};

// Nothing in these tensors is trusted.
struct EngineBatch {
  const int* table;  // [sequences, most_pages]
  int64_t table_stride;
  const int* lengths;       // [sequences]
  const int* query_starts;  // [sequences + 1]
  const uint8_t* prompts;   // [sequences], or null.

  int sequences;
  int most_pages;
  int page_count;
  int most_rows;
  int most_tokens;  // Of one sequence.
  int window;
  Selector selector;
  Selector for_prompts;
  Planner planner;
  PlanMemory plan;

  // Planning begins with this, for each sequence. Threads may share the work: each copies every
  // `step`th entry of the table from its `first`, and `all(b)` tells them whether b holds for all.
  template <typename All>
  WINNOW_ANYWHERE void Describe(int i, int first, int step, const All& all) const {
    const int page_tokens = planner.geometry.page_tokens;
    const int64_t tokens = int64_t{query_starts[i + 1]} - query_starts[i];
    const int length = lengths[i];
    const int64_t row = int64_t{i} * most_pages;
    Descriptor d = {.kv_table = row,
                    .representation_table = row,
                    .first_row = query_starts[i],
                    .tokens = static_cast<int>(tokens),
                    .window = window,
                    .selector = prompts != nullptr && prompts[i] != 0
                                    ? for_prompts.ForCall(tokens, window)
                                    : selector,
                    .reads = Reads::kInvalid};
    d.weighed = d.selector.mass > 0;

    if (length == 0 || tokens == 0) {
      d.reads = Reads::kPadding;
    } else if (0 < tokens && tokens <= std::min(length, most_tokens) &&
               length <= most_pages * page_tokens) {
      d.position = length - d.tokens;
      const Range pages = d.SeenByAny({0, d.tokens}).pieces(page_tokens);
      bool good = true;
      for (int entry = pages.begin + first; entry < pages.end; entry += step) {
        const int page = plan.tables[row + entry] = table[i * table_stride + entry];
        good &= 0 <= page && page < page_count;
      }
      if (all(good)) d.reads = Reads::kSelected;
    }
    if (first == 0) plan.descriptors[i] = d;
  }

  // And it ends with this. See Planner for `scan`.
  template <typename Scan>
  WINNOW_ANYWHERE Work Plan(const Scan& scan) const {
    const int falls = scan(
        sequences, [&](int i) { return int{query_starts[i + 1] < query_starts[i]}; },
        [](int, int) {});
    if (falls > 0 || query_starts[0] != 0 || query_starts[sequences] > most_rows) {
      return {.rows = PagedBatch::kMalformed};
    }
    const Work writes = planner.PlanWrites(scan, plan.descriptors, sequences, plan.writes);
    return writes + planner.PlanQueries(scan, plan.descriptors, sequences, plan.runs);
  }
};

// Pairs of pages, of which the first is copied to the second. A pair with a number that is out of
// range is left out.
struct PageCopies {
  PagePool pool;
  int page_count;
  const int* sources;
  const int* targets;
  int count;

  // One head of one pair. It copies every `step`th word, from the `first` on.
  WINNOW_ANYWHERE void Copy(int pair, int head, int first, int step) const {
    const Geometry& g = pool.geometry;
    const Range valid = {0, page_count};
    if (!valid.contains(sources[pair]) || !valid.contains(targets[pair])) return;
    const auto copy = [&]<typename Word>(Word, const PageArray& array, int rows, int row_bytes) {
      const int words = row_bytes / int{sizeof(Word)};
      for (int i = first; i < rows * words; i += step) {
        reinterpret_cast<Word*>(array.at(targets[pair], head, i / words))[i % words] =
            reinterpret_cast<const Word*>(array.at(sources[pair], head, i / words))[i % words];
      }
    };
    struct alignas(16) Sixteen {
      std::byte bytes[16];
    };
    copy(Sixteen{}, pool.kv.keys, g.page_tokens, g.stored_bytes(g.head_dim));
    copy(Sixteen{}, pool.kv.values, g.page_tokens, g.stored_bytes(g.token_channels() - g.head_dim));
    copy(0, pool.kv.scales, g.page_tokens, g.scale_bytes());
    copy(Sixteen{}, pool.representations, g.page_units(), g.unit_bytes());
  }
};

}  // namespace winnow
