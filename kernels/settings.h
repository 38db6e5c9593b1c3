// Checks what users ask for, through the library or the server, and fills in the defaults.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "kernels/descriptor.h"
#include "winnow/paged.h"

namespace winnow {

absl::StatusOr<Geometry> MakeGeometry(const paged::PageSpec& spec);
absl::StatusOr<Selector> MakeSelector(const Selection& selection, const Geometry& geometry);

// Sets the operands' scale and soft cap.
absl::Status SetLogits(std::optional<double> scale, std::optional<double> soft_cap,
                       const Geometry& geometry, Operands& operands);

}  // namespace winnow
