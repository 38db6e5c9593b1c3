#pragma once

#include "plan_slots.h"
#include "transport/call.h"
#include "winnow/remote_pages.h"

namespace winnow::client {

class FrontEnd;

// Turns one device's parcels into messages, and the replies back into parcels.
class ParcelSession final : public paged::PageSession {
 public:
  // Its plans take the server's slots from `first_slot` on. `lane` may be null.
  ParcelSession(FrontEnd& front_end, int first_slot, std::unique_ptr<Session> lane);

  std::span<std::byte> lane() const override { return {lane_memory_.get(), lane_bytes_}; }
  bool lane_is_open() const override { return lane_ != nullptr; }
  absl::Status Run(const paged::RemoteCall& call, uint64_t plan_number, std::byte* parcel) override;
  paged::PlanNumbers known_plans() const override { return plans_.numbers(); }

 private:
  absl::Status Copy(const paged::RemoteCall& call, const std::byte* parcel);
  absl::Status Step(const paged::RemoteCall& call, uint64_t plan_number, std::byte* parcel);
  // One try. `request` has all that is about the plan.
  absl::StatusOr<v1::SessionResponse> Send(const paged::RemoteCall& call,
                                           v1::StepPagesRequest request, std::byte* parcel);

  FrontEnd& front_end_;
  const int first_slot_;
  std::unique_ptr<Session> lane_;
  std::shared_ptr<std::byte> lane_memory_;
  size_t lane_bytes_ = 0;
  PlanSlots plans_;
};

}  // namespace winnow::client
