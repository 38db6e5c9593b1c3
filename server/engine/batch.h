#pragma once

#include <vector>

#include "server/engine/batch_request.h"
#include "server/engine/sequences.h"

namespace winnow {

// A request's items, matched with their sequences.
struct Batch {
  struct Item {
    const BatchRequest::Item* request;
    std::shared_ptr<SequenceState> sequence;
    Layer* layer;
    // Its tokens' place in the request's tensors.
    int64_t first_row;
    int tokens;
    // The layer's length once the request has written to it.
    int length;
  };

  enum class Use : uint8_t { kRead, kAppend, kStep };

  static absl::StatusOr<Batch> Resolve(const State& state, const Tenant& tenant, Use use,
                                       const BatchRequest& request);

  Batch() = default;
  Batch(Batch&&) = default;
  Batch& operator=(Batch&&) = default;
  // Restocks the layers' spares, whatever came of the request. So it must outlive its Writer.
  ~Batch();

  // Renews the leases, and frees what a window has left behind.
  void Finish(Clock::time_point now) const;

  int size() const { return static_cast<int>(items.size()); }
  LayerScales& ScalesOf(const Item& item) const { return cache->scales[item.request->layer]; }
  const Layout& layout() const { return cache->layout; }
  const Geometry& geometry() const { return cache->layout.geometry; }

  Use use = Use::kRead;
  std::shared_ptr<CacheState> cache;
  std::vector<Item> items;
  int64_t tokens = 0;
};

}  // namespace winnow
