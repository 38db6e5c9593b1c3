// Checks what users ask for, through the library or the server, and fills in the defaults.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "kernels/descriptor.h"
#include "winnow/paged.h"

namespace winnow {

inline constexpr int kMaxFirstHead = 1 << 30;

absl::StatusOr<Geometry> MakeGeometry(const paged::PageSpec& spec);

// What a call reports beside its output, which one method or the other cannot.
enum class Report : uint8_t { kNothing, kScores, kBlocks, kTokens };

absl::StatusOr<Selector> MakeSelector(const Selection& selection, const Geometry& geometry,
                                      Report report = Report::kNothing);
// For a selector that was made before its report was known.
absl::Status CheckReport(const Selector& selector, Report report);

absl::Status CheckTakesChannelScales(const Geometry& geometry);

// Sets the operands' scale and soft cap.
absl::Status SetLogits(std::optional<double> scale, std::optional<double> soft_cap,
                       const Geometry& geometry, Operands& operands);

}  // namespace winnow
