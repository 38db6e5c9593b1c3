#pragma once

#include <optional>
#include <vector>

#include "server/engine/attention/batch.h"
#include "server/engine/attention/named_reads.h"

namespace winnow {

// A request's queries once they are validated: what each sees, and how it chooses what to read.
struct QueryPlan {
  static absl::StatusOr<QueryPlan> Create(const Batch& batch, const BatchRequest& request,
                                          const Region& region, bool for_scores);

  // As the request has it.
  Selection SelectionOf(const Batch::Item& item) const {
    if (item.request->selection) return *item.request->selection;
    return options->selection ? *options->selection : Selection();
  }
  // For the `token`-th query of an item.
  int Position(const Batch::Item& item, int token) const;
  Range View(const Batch::Item& item, int token) const {
    return batch->layout().View(std::max(0, Position(item, token) + 1));
  }

  // Of a token.
  int64_t q_bytes() const { return int64_t{q_heads} * batch->geometry().key_bytes(); }
  int64_t output_bytes() const { return int64_t{q_heads} * batch->geometry().value_bytes(); }

  const Batch* batch;
  const std::byte* q;
  const BatchRequest::Options* options;
  std::span<const int64_t> positions;
  int q_heads;
  Operands logits;                  // Only its scale, its soft cap and its first head.
  std::vector<Selector> selectors;  // Per item.
  std::optional<NamedReads> named;
};

}  // namespace winnow
