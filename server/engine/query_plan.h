#pragma once

#include <optional>
#include <vector>

#include "server/engine/batch.h"
#include "server/engine/named_reads.h"
#include "server/engine/selector.h"

namespace winnow {

using Positions = google::protobuf::RepeatedField<int64_t>;

// A request's queries once they are validated: what each sees, and how it chooses what to read.
struct QueryPlan {
  // `positions` may be empty.
  static absl::StatusOr<QueryPlan> Create(const Batch& batch, const v1::Tensor& q,
                                          const v1::AttentionOptions& options,
                                          const Positions& positions, const Region& region);

  // For the `token`-th query of an item.
  Range View(const Batch::Item& item, int token) const;

  // Of a token.
  int64_t q_bytes() const { return int64_t{q_heads} * batch->geometry().key_bytes(); }
  int64_t output_bytes() const { return int64_t{q_heads} * batch->geometry().value_bytes(); }

  const Batch* batch;
  const std::byte* q;
  const v1::AttentionOptions* options;
  const Positions* positions;
  int q_heads;
  float scale;
  std::vector<Selector> selectors;  // Per item.
  std::optional<NamedReads> named;
};

}  // namespace winnow
