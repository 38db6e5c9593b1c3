// For a call on pages that are on a server, the library gathers the tensors into a *parcel* in host
// memory. The client takes that to the server and back, and the library scatters the results.
#pragma once

#include <array>
#include <cstdint>

#include "winnow/page_spec.h"

namespace winnow::paged {

// The numbers of the plans that a session remembers.
using PlanNumbers = std::array<uint64_t, 8>;

// A plan's memory is a copy of its batch: the plan's number as a uint64_t, and then these arrays.
// Each filling of a plan gets a new number.
struct PlanLayout {
  constexpr explicit PlanLayout(const PlanOptions& options)
      : query_starts(lengths + 4 * options.sequences),
        table(query_starts + 4 * (options.sequences + 1)),
        prompts(table + 4 * options.sequences * options.most_pages),
        end(prompts + (options.sequences + 3) / 4 * 4) {}

  int64_t lengths = sizeof(uint64_t);
  int64_t query_starts;
  int64_t table;
  int64_t prompts;
  int64_t end;
};

// All of a call that stays the same when a CUDA graph is replayed.
struct RemoteCall {
  // Of the parcel. It is row-major, and empty if the call has no such array.
  struct Part {
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  std::array<char, 64> handle = {};  // Of the pages, ending in 0.
  PageSpec spec;
  PlanOptions options;
  bool appends = false;  // With neither of these two, it copies pages.
  bool attends = false;
  int64_t tokens = 0;
  int64_t layer = 0;
  std::optional<double> scale;
  std::optional<double> soft_cap;
  Listing listing = Listing::kNone;
  int64_t list_width = 0;

  Part k, v, q, sink_logits, plan, sources, targets;
  Part output, lse, entries, weights;
  int64_t parcel_bytes = 0;
};

}  // namespace winnow::paged
