#pragma once

#include "server/engine/attention/batch.h"
#include "server/engine/sequences/sequences.h"

namespace winnow {

// A batch whose items are layers of a cache's sequences.
struct SequenceBatch final : Batch {
  enum class Use : uint8_t { kRead, kAppend, kStep };

  static absl::StatusOr<SequenceBatch> Resolve(const State& state, const Tenant& tenant, Use use,
                                               const BatchRequest& request);

  SequenceBatch() = default;
  SequenceBatch(SequenceBatch&&) = default;
  SequenceBatch& operator=(SequenceBatch&&) = default;
  // Restocks the layers' reserved pages, whatever came of the request. So it must outlive its
  // SequenceWriter.
  ~SequenceBatch() override;

  const Layout& layout() const override { return cache->layout; }
  Descriptor Describe(const Item& item) const override {
    return item.layer->Describe(layout(), cache->memory);
  }
  std::optional<ChannelScales> ScalesForWrite(const Item& item, int position,
                                              Launch& launch) const override;
  std::optional<ChannelScales> ScalesForQuery(const Item& item, Launch& launch) const override {
    return ScalesOf(item).StageForQuery(*item.layer, layout(), cache->memory, launch);
  }
  LayerScales& ScalesOf(const Item& item) const { return cache->scales[item.request->layer]; }

  // Renews the leases, and frees what a window has left behind.
  void Finish(Clock::time_point now) const;

  Use use = Use::kRead;
  std::shared_ptr<CacheState> cache;
};

}  // namespace winnow
