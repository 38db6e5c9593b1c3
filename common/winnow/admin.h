// How an admin finds sequences, and what it sees of them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace winnow {

// The sequences that meet all the conditions that are set.
struct SequenceFilter {
  std::vector<std::string> ids;
  std::optional<std::string> tenant;
  std::optional<std::string> cache;
  std::optional<double> idle_seconds;  // At least.
};

// What an operator sees of a sequence.
struct SequenceSummary {
  std::string id;
  std::string node;
  std::string tenant;
  std::string cache;
  int64_t tokens = 0;
  int64_t reserved = 0;
  double idle_seconds = 0;
  double lease_seconds = 0;
};

}  // namespace winnow
