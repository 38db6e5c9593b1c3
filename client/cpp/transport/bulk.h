// The tensors that make up most of a call. They are copied into its session's region, whole or part
// by part, and otherwise into the message.
#pragma once

#include <array>
#include <span>

#include "transport/session.h"
#include "winnow/tensor.h"

namespace winnow::client {

struct Bulk {
  // The message's tensor has its dtype and shape, and no data yet.
  struct Entry {
    const TensorView* view = nullptr;
    v1::Tensor* tensor = nullptr;
    int64_t bytes = 0;
    int64_t rows = 0;  // 0 if it is empty.
  };

  Entry k;
  Entry v;
  Entry q;
  int64_t output_bytes = 0;
  // If set, the views lie in this memory, and the output goes there too, at `output_offset`.
  // Nothing is copied if it is a session's region.
  std::byte* parcel = nullptr;
  int64_t output_offset = 0;

  std::array<Entry, 3> entries() const { return {k, v, q}; }

  // In the region, with room for the output, if all that fits. Otherwise in the message. Returns
  // how much of the region was written.
  size_t Place(std::span<std::byte> region, v1::SessionRequest& request) const;
  // Moves what was put in the region into the message.
  void Reclaim(std::span<std::byte> region, v1::SessionRequest& request) const;

  // Whether this is a long append, whose views are needed until the call is over.
  bool in_parts() const;
  int64_t PartsOn(const Session& session) const;
  absl::Status SendParts(Session& session, const Patience& patience) const;

  // Moves the data of a reply's output to the parcel, or else into the message.
  absl::Status TakeOutput(std::span<std::byte> region, v1::SessionResponse& response) const;
};

}  // namespace winnow::client
