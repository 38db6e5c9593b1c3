#pragma once

#include <vector>

#include "winnow/remote_call.h"
#include "winnow/v1/pages.pb.h"

namespace winnow::client {

// The client's copy of the plans that a server keeps for one session. With it, a new plan's table
// can be sent as its changes from an earlier one, and any plan can be sent again.
class PlanSlots {
 public:
  // The slot that has this plan, or none.
  std::optional<int> Use(uint64_t number);
  // Puts the plan that lies in `memory` into a slot, and returns which. The message gets what the
  // server needs to do the same.
  int Add(uint64_t number, const paged::RemoteCall& call, const std::byte* memory,
          v1::Plan& message);
  // For a server that has lost it.
  v1::Plan Whole(int slot) const;

  paged::PlanNumbers numbers() const;

 private:
  using Table = std::vector<std::vector<int>>;

  struct Slot {
    uint64_t number = 0;
    uint64_t last_use = 0;
    std::string kind;  // Its options. A plan of the same kind is likely to be its next pass.
    v1::Plan batch;    // Without the table.
    Table table;
  };

  std::array<Slot, paged::PlanNumbers().size()> slots_;
  uint64_t uses_ = 0;
  uint64_t newest_ = 0;
};

}  // namespace winnow::client
