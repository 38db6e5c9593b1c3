#pragma once

#include <optional>
#include <vector>

#include "server/engine/requests/batch_request.h"
#include "server/engine/scheduling/launch.h"
#include "server/engine/state.h"

namespace winnow {

// A request's items, matched with the pages that hold their tokens. Those are the pages of
// sequences, or pages that a front-end has allocated.
struct Batch {
  struct Item {
    const BatchRequest::Item* request;
    // These two are null in allocated pages.
    std::shared_ptr<SequenceState> sequence;
    Layer* layer;
    // Its tokens' place in the request's tensors.
    int64_t first_row;
    int tokens;
    // Its length once the request has written to it.
    int length;
  };

  Batch() = default;
  Batch(Batch&&) = default;
  Batch& operator=(Batch&&) = default;
  virtual ~Batch() = default;

  virtual const Layout& layout() const = 0;
  // The item's tables and its window.
  virtual Descriptor Describe(const Item& item) const = 0;
  // The channel scales for a write that completes a sketch, from this position on, and for a query
  // that scores. None means that the item must wait for another launch.
  virtual std::optional<ChannelScales> ScalesForWrite(const Item& item, int position,
                                                      Launch& launch) const = 0;
  virtual std::optional<ChannelScales> ScalesForQuery(const Item& item, Launch& launch) const = 0;

  int size() const { return static_cast<int>(items.size()); }
  const Geometry& geometry() const { return layout().geometry; }

  std::vector<Item> items;  // In the order of their rows.
  int64_t tokens = 0;       // The tensors' rows. With allocated pages, some may be no item's.
};

}  // namespace winnow
