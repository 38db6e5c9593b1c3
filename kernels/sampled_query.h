// One KV head of a query token that samples its keys.
#pragma once

#include <limits>

#include "kernels/paged_batch.h"

namespace winnow {

// Its read list has `stripes.drawn` entries for each stripe, ascending and then padded. After those
// come the fixed keys, and more padding.
class SampledQuery {
 public:
  // For the `index`th scored token of the batch, which is in this run.
  WINNOW_ANYWHERE SampledQuery(const PagedBatch& batch, const QueryRun& run, int index, int kv_head)
      : pool(batch.pool),
        operands(batch.OperandsOf(run)),
        stripes(run.selector.StripesFor(pool.geometry, run.View(index - run.before.scored))),
        lots(operands.layer, operands.first_head + static_cast<uint32_t>(kv_head)),
        kv_head(kv_head),
        group(batch.tiling.group),
        attends(run.attends()),
        weighed(run.weighed),
        tables_(batch.TablesOf(run)),
        row_(run.first_row + index - run.before.scored),
        list_size_(run.selector.BudgetFor(stripes.view.size())) {}

  // Of the `member`th query head of the group.
  constexpr const std::byte* q(int member) const {
    return operands.q.at(row_, kv_head * group + member);
  }
  constexpr const std::byte* Sketch(int group_number) const {
    return pool.Unit(tables_, kv_head, group_number);
  }
  WINNOW_ANYWHERE StoredRow FixedKey(int nth) const {
    return pool.Token(tables_, kv_head, stripes.FixedKey(nth)).key;
  }

  // If it does not attend, its priorities are wanted instead.
  constexpr float& priority(int position) const {
    return operands.scores[int64_t{kv_head} * stripes.view.size() + position - stripes.view.begin];
  }

  // The rest is for one that attends. A position of -1 is padding.
  WINNOW_ANYWHERE void SetEntry(int entry, int position) const {
    list().indices[entry] = position;
    list().pages[entry] = position < 0 ? 0 : pool.PageOf(tables_, position);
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
    return operands.draws.bars + (list_number() * operands.draws.stripes + stripe) * group;
  }

  // Lists the fixed keys, or gives them their priority. It does every `step`th part of the work,
  // from the `first` on.
  WINNOW_ANYWHERE void NoteFixedKeys(int first, int step) const {
    const int drawn = stripes.count * stripes.drawn;
    for (int nth = first; drawn + nth < list_size_; nth += step) {
      const int position = nth < stripes.fixed() ? stripes.FixedKey(nth) : -1;
      if (attends) {
        SetEntry(drawn + nth, position);
      } else if (position >= 0) {
        priority(position) = std::numeric_limits<float>::infinity();
      }
    }
  }

  const PagePool& pool;
  const Operands& operands;
  const Stripes stripes;
  const Lots lots;
  const int kv_head;
  const int group;
  const bool attends;
  const bool weighed;  // Whether HeadBar::skipped is wanted.

 private:
  constexpr int64_t list_number() const { return int64_t{row_} * pool.geometry.kv_heads + kv_head; }
  constexpr ReadLists list() const {
    return operands.lists.of(row_, pool.geometry.kv_heads, kv_head);
  }

  PageTables tables_;
  int row_;
  int list_size_;
};

}  // namespace winnow
