// How a GPU hands a call to a thread of the host, with no word from the caller's own thread.
//
// 1. Post() packs the parcel, and describes the call in the mailbox.
// 2. The stream sets `posted`, and waits until the word `wake` is not 0.
// 3. The relay's thread clears `posted`, makes the call, and sets `wake.answered`.
// 4. Collect() unpacks the results, or makes them NaN, and clears `wake.answered`.
//
// Each exchange leaves the flags as it found them, so a CUDA graph can replay it.
#pragma once

#include "kernels/paged/remote/parcel.h"

namespace winnow::paged::remote {

// In pinned memory.
struct Mailbox {
  // The device writes these.
  uint32_t posted = 0;
  bool in_lane = false;
  std::byte* spare = nullptr;
  uint64_t ticket = 0;
  uint64_t plan_number = 0;
  RemoteCall call;

  // The host writes these.
  struct alignas(128) Wake {
    uint8_t answered = 0;
    uint8_t closed = 0;  // The relay is gone, so no stream waits any more.
    uint16_t zero = 0;
  } wake;
  bool failed = false;
  bool lane_is_open = false;
  PlanNumbers known_plans = {};
};

struct Exchange {
  Shipment shipment;
  Mailbox* mailbox;
  Address lane;      // Null if there is none, or the parcel does not fit.
  std::byte* spare;  // Pinned memory, for a parcel that is not in the lane.
  uint64_t ticket;   // It counts the calls that are not in a graph, and is 0 for the others.

  // What an exchange reads of the mailbox. On a GPU, one thread of each block does that.
  struct Route {
    Address parcel;  // Null if nothing is to be packed, or there are no results.
    bool needs_plan;
  };

  WINNOW_ANYWHERE Route RouteOut() const {
    const uint64_t number = shipment.plan_number();
    bool known = false;
    for (const uint64_t other : mailbox->known_plans) known |= other == number;
    Address parcel = mailbox->lane_is_open && lane != nullptr ? lane : spare;
    return {mailbox->wake.closed != 0 ? nullptr : parcel, !known};
  }

  WINNOW_ANYWHERE void Post(Route route, int first, int step) const {
    if (route.parcel == nullptr) return;
    shipment.inputs.Pack(route.parcel, first, step);
    if (route.needs_plan) shipment.plan.Pack(route.parcel, first, step);
    const auto* from = reinterpret_cast<const uint64_t*>(&shipment.call);
    for (int i = first; i < int{sizeof(RemoteCall) / sizeof(uint64_t)}; i += step) {
      reinterpret_cast<uint64_t*>(&mailbox->call)[i] = from[i];
    }
    if (first > 0) return;
    mailbox->in_lane = route.parcel == lane;
    mailbox->spare = spare;
    mailbox->ticket = ticket;
    mailbox->plan_number = shipment.plan_number();
  }

  WINNOW_ANYWHERE Route RouteBack() const {
    Address parcel = mailbox->in_lane ? lane : spare;
    return {mailbox->failed ? nullptr : parcel, false};
  }

  WINNOW_ANYWHERE void Collect(Route route, int first, int step) const {
    const Pieces& outputs = shipment.outputs;
    route.parcel == nullptr ? outputs.Spoil(first, step)
                            : outputs.Unpack(route.parcel, first, step);
    if (first == 0) mailbox->wake.answered = 0;
  }
};

}  // namespace winnow::paged::remote
