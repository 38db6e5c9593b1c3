#pragma once

#include <optional>

#include "transport/connection.h"

namespace winnow::client {

// Refuses one request's tensors as the server would, before they are copied.
class SizeCheck {
 public:
  explicit SizeCheck(Connection& connection) : connection_(connection) {}

  // For a view of which this part is to be sent. Its data is not looked at.
  absl::Status Add(absl::string_view field, const TensorView& view, double part = 1);

 private:
  Connection& connection_;
  double total_bytes_ = 0;
  std::optional<v1::GetStatusResponse> limits_;  // Once they were worth asking for.
};

}  // namespace winnow::client
