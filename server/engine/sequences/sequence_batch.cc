#include "server/engine/sequences/sequence_batch.h"

namespace winnow {

absl::StatusOr<SequenceBatch> SequenceBatch::Resolve(const State& state, const Tenant& tenant,
                                                     Use use, const BatchRequest& request) {
  const auto& items = request.items;
  // Sequences come first: after a restart, their loss is the error that a client needs to hear.
  WINNOW_ASSIGN_OR_RETURN(Sequences sequences, UseSequences(state, tenant, items));
  WINNOW_RETURN_IF_ERROR(CheckDistinct(sequences));
  SequenceBatch batch;
  batch.use = use;
  WINNOW_ASSIGN_OR_RETURN(batch.cache, tenant.FindCache(request.cache));
  batch.items.reserve(items.size());
  WINNOW_RETURN_IF_ERROR(CheckItems(std::ssize(items), [&](int i) {
    const BatchRequest::Item& item = items[i];
    if (sequences[i]->cache != batch.cache) {
      return Invalid("its sequence belongs to cache %s, and must belong to %s",
                     Quote(sequences[i]->cache->name), Quote(request.cache));
    }
    WINNOW_RETURN_IF_ERROR(CheckRange("layer", item.layer, 0, batch.layout().layers - 1));
    WINNOW_RETURN_IF_ERROR(CheckRange("its number of tokens", item.tokens, 0, kMaxTokens));
    if (use == Use::kAppend && item.selection) return Invalid("selection needs queries");
    if (use == Use::kRead && (item.position != 0 || item.serial != 0)) {
      return Invalid("position and serial are for writes; queries are placed by positions");
    }
    Layer& layer = sequences[i]->layers[item.layer];
    batch.items.push_back({.request = &item,
                           .sequence = std::move(sequences[i]),
                           .layer = &layer,
                           .first_row = batch.tokens,
                           .tokens = static_cast<int>(item.tokens),
                           .length = layer.length()});
    batch.tokens += item.tokens;
    return absl::OkStatus();
  }));
  return batch;
}

SequenceBatch::~SequenceBatch() {
  for (const Item& item : items) item.sequence->Restock(static_cast<int>(item.request->layer));
}

std::optional<ChannelScales> SequenceBatch::ScalesForWrite(const Item& item, int position,
                                                           Launch& launch) const {
  LayerScales& scales = ScalesOf(item);
  if (!launch.Fits({.inputs = scales.input_bytes()})) return std::nullopt;
  return scales.StageForWrite(*item.layer, position, launch);
}

void SequenceBatch::Finish(Clock::time_point now) const {
  for (const Item& item : items) {
    item.sequence->last_use = item.sequence->last_batch = now;
    if (use == Use::kRead || item.tokens == 0) continue;
    // A step may be retried, so what its first query sees has to stay until the next write.
    item.layer->Slide(layout(), use == Use::kStep ? item.length - item.tokens + 1 : item.length);
  }
}

}  // namespace winnow
