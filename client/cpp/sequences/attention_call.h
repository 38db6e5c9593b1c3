#pragma once

#include <memory>
#include <span>
#include <vector>

#include "sequences/batch.h"
#include "sequences/split.h"

namespace winnow::client {

// An Append, Attend, Step or Score, as a call to each of the nodes that its sequences are on.
class AttentionCall {
 public:
  enum class Kind : uint8_t { kAppend, kAttend, kStep, kScore };

  // Unless it is `submitted`, this returns once the nodes have answered. Any error is kept for
  // Take().
  AttentionCall(Fleet& fleet, const Cache& cache, Kind kind, std::span<const Item> items,
                const Arguments& arguments, bool submitted);

  // These three are as in Call. The replies are handed over as one.
  bool Answered() const;
  absl::Status Wait() const;
  absl::StatusOr<v1::SessionResponse> Take() const;

 private:
  // Sends nothing unless it can send all.
  absl::Status Send(Fleet& fleet, const Cache& cache, Kind kind, std::span<const Item> items,
                    const Arguments& arguments, bool submitted);
  void StartCalls() const;

  std::vector<Share> shares_;
  std::vector<std::shared_ptr<Call>> calls_;  // One for each. With no shares, the refusal.
  RowStarts starts_;                          // If there are several.
};

}  // namespace winnow::client
