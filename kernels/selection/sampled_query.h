// One KV head of a query token that samples its keys.
#pragma once

#include <limits>

#include "kernels/paged_batch.h"

namespace winnow {

// All but the pool, so that a kernel can keep them in shared memory.
struct SampledQueryFields {
  const Operands& operands;
  PageTables tables;
  Rows heads;  // Of q, from the KV head's first on.
  float scale;
  float soft_cap;
  Stripes stripes;
  Lots lots;
  int row;
  int kv_head;
  int heads_per_kv;
  int list_size;
  bool attends;
  bool weighed;  // Whether HeadBar::skipped is wanted.
  bool reports_list;

  WINNOW_ANYWHERE static SampledQueryFields Of(const PagedBatch& batch, const QueryRun& run,
                                               int nth, int kv_head) {
    const Operands& operands = batch.OperandsOf(run);
    const Range view = run.View(nth);
    const int row = run.first_row + nth;
    const int heads_per_kv = batch.tiling.heads_per_kv;
    return {.operands = operands,
            .tables = batch.TablesOf(run),
            .heads = {operands.q.at(row, kv_head * heads_per_kv), 0, operands.q.head_stride},
            .scale = operands.scale,
            .soft_cap = operands.soft_cap,
            .stripes = run.scored() ? run.selector.StripesFor(batch.geometry(), view)
                                    : Stripes::None(view),
            .lots = Lots(operands.layer, operands.first_head + static_cast<uint32_t>(kv_head)),
            .row = row,
            .kv_head = kv_head,
            .heads_per_kv = heads_per_kv,
            .list_size = run.selector.BudgetFor(view.size()),
            .attends = run.attends(),
            .weighed = run.weighed,
            .reports_list = run.scored() && operands.reports_lists};
  }
};

// Its read list has `stripes.drawn` entries for each stripe, with any padding last. After those
// come the fixed keys, and more padding. Hot slots go to the entries in order, so a stripe's are
// ascending, except in a list that is only reported.
class SampledQuery : public SampledQueryFields {
 public:
  // For the run's nth token. If the run reads everything, all of its keys are fixed.
  WINNOW_ANYWHERE SampledQuery(const PagedBatch& batch, const QueryRun& run, int nth, int kv_head)
      : SampledQueryFields(Of(batch, run, nth, kv_head)), pool(batch.pool) {}
  constexpr SampledQuery(const SampledQueryFields& fields, const PagePool& pool)
      : SampledQueryFields(fields), pool(pool) {}

  // Of the `member`th query head. The last stands in for any missing.
  constexpr const std::byte* q(int member) const {
    return heads.at(0, std::min(member, heads_per_kv - 1));
  }
  // A group's entry in the table, and its sketch in that page.
  constexpr const int* SketchPage(unsigned number) const {
    return tables.representations + pool.TableIndex(number * kGroupTokens);
  }
  constexpr const std::byte* Sketch(unsigned number, int page) const {
    return pool.representations.at(page, kv_head, pool.RowOf(number * kGroupTokens) >> kGroupShift);
  }
  constexpr const std::byte* Sketch(unsigned number) const {
    return Sketch(number, *SketchPage(number));
  }
  WINNOW_ANYWHERE StoredToken Token(int position) const {
    return pool.Token(tables, kv_head, position);
  }
  WINNOW_ANYWHERE StoredRow FixedKey(int nth) const { return Token(stripes.FixedKey(nth)).key; }

  // If it does not attend, its priorities are wanted instead.
  constexpr float& priority(int position) const {
    return operands.scores[int64_t{kv_head} * stripes.view.size() + position - stripes.view.begin];
  }

  // The rest is for one that attends. A position of -1 is padding.
  WINNOW_ANYWHERE void SetEntry(int entry, int position) const {
    list().indices[entry] = position;
    list().pages[entry] = position < 0 ? 0 : pool.PageOf(tables, position);
    weight(entry) = position < 0 ? 0 : 1;
  }
  constexpr float& weight(int entry) const {
    return operands.draws.weights[list_number() * operands.lists.width + entry];
  }
  WINNOW_ANYWHERE StoredRow Key(int entry) const {
    return operands.Listed(pool, kv_head, list().pages[entry], list().indices[entry]).key;
  }
  WINNOW_ANYWHERE float Magnitude(int entry) const {
    const int position = list().indices[entry];
    return pool.geometry.sketch().magnitude(Sketch(position / kGroupTokens),
                                            position % kGroupTokens);
  }
  // One for each member.
  constexpr HeadBar* bars(int stripe) const {
    return operands.draws.bars + (list_number() * operands.draws.stripes + stripe) * heads_per_kv;
  }

  // Lists the fixed keys, or gives them their priority. It does every `step`th part of the work,
  // from the `first` on.
  WINNOW_ANYWHERE void NoteFixedKeys(int first, int step) const {
    const int drawn = stripes.count * stripes.drawn;
    for (int nth = first; drawn + nth < list_size; nth += step) {
      const int position = nth < stripes.fixed() ? stripes.FixedKey(nth) : -1;
      if (attends) {
        SetEntry(drawn + nth, position);
      } else if (position >= 0) {
        priority(position) = std::numeric_limits<float>::infinity();
      }
    }
  }

  const PagePool& pool;

 private:
  constexpr int64_t list_number() const { return int64_t{row} * pool.geometry.kv_heads + kv_head; }
  constexpr ReadLists list() const {
    return operands.lists.of(row, pool.geometry.kv_heads, kv_head);
  }
};

}  // namespace winnow
