#pragma once

#include <memory>
#include <span>
#include <vector>

#include "split.h"
#include "visit.h"

namespace winnow::client {

// An Append, Attend, Step or Score, as a flight to each of the nodes that its sequences are on.
class Sent {
 public:
  enum class Kind : uint8_t { kAppend, kAttend, kStep, kScore };

  // Unless it is `async`, this returns once the nodes have answered. Any error is kept for Take().
  Sent(Fleet& fleet, const Cache& cache, Kind kind, std::span<const Item> items,
       const Arguments& arguments, bool async);

  bool Answered() const;
  // Waits for the replies, and hands them over as one, once.
  absl::StatusOr<v1::SessionResponse> Take() const;

 private:
  void Start() const;

  std::vector<Share> shares_;
  std::vector<std::shared_ptr<Flight>> flights_;  // One for each.
  RowStarts starts_;                              // If there are several.
  absl::Status refusal_;
};

}  // namespace winnow::client
