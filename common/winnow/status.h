// What Winnow adds to an absl::Status: which items of a batch were at fault.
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
inline constexpr char kSequenceLostPayload[] = "winnow/sequence_lost";

// Indices of the items of a batch that made it fail. Empty if the fault is the whole request's.
inline std::vector<int> ItemsAtFault(const absl::Status& status) {
  const std::string list(status.GetPayload(kItemsPayload).value_or(absl::Cord()));
  std::vector<int> items;
  for (const absl::string_view text : absl::StrSplit(list, ',')) {
    if (int item = 0; absl::SimpleAtoi(text, &item)) items.push_back(item);
  }
  return items;
}

// Whether those items name sequences that were released, expired, or died with their server.
inline bool IsSequenceLost(const absl::Status& status) {
  return status.GetPayload(kSequenceLostPayload).has_value();
}

inline absl::Status WithItemsAtFault(absl::Status status, const std::vector<int>& items) {
  if (!items.empty()) status.SetPayload(kItemsPayload, absl::Cord(absl::StrJoin(items, ",")));
  return status;
}

inline absl::Status WithSequenceLost(absl::Status status) {
  status.SetPayload(kSequenceLostPayload, absl::Cord());
  return status;
}

}  // namespace winnow
