// What Winnow adds to an absl::Status: what went wrong with which items of a batch.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace winnow {

inline constexpr char kItemsPayload[] = "winnow/items";
inline constexpr char kLandedPayload[] = "winnow/landed";
inline constexpr char kSequenceLostPayload[] = "winnow/sequence_lost";
inline constexpr char kNodeLostPayload[] = "winnow/node_lost";

inline std::vector<int> ItemsIn(const absl::Status& status, const char* payload) {
  const std::string list(status.GetPayload(payload).value_or(absl::Cord()));
  std::vector<int> items;
  for (const absl::string_view text : absl::StrSplit(list, ',')) {
    if (int item = 0; absl::SimpleAtoi(text, &item)) items.push_back(item);
  }
  return items;
}

inline absl::Status WithPayload(absl::Status status, const char* payload,
                                const std::vector<int>& items = {}) {
  status.SetPayload(payload, absl::Cord(absl::StrJoin(items, ",")));
  return status;
}

// Indices of the items of a batch that made it fail. Empty if the fault is the whole request's.
inline std::vector<int> ItemsAtFault(const absl::Status& status) {
  return ItemsIn(status, kItemsPayload);
}

// Of a batch that spans nodes, the items on those where it succeeded.
inline std::vector<int> ItemsLanded(const absl::Status& status) {
  return ItemsIn(status, kLandedPayload);
}

// Whether the items at fault name sequences that were released, expired, or died with their server.
inline bool IsSequenceLost(const absl::Status& status) {
  return status.GetPayload(kSequenceLostPayload).has_value();
}

// Whether their server cannot be reached. The code is then UNAVAILABLE.
inline bool IsNodeLost(const absl::Status& status) {
  return status.GetPayload(kNodeLostPayload).has_value();
}

inline absl::Status WithItemsAtFault(absl::Status status, const std::vector<int>& items) {
  return items.empty() ? status : WithPayload(std::move(status), kItemsPayload, items);
}

inline absl::Status WithSequenceLost(absl::Status status) {
  return WithPayload(std::move(status), kSequenceLostPayload);
}

}  // namespace winnow
