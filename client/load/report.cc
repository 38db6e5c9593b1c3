#include "report.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace winnow::load {
namespace {

// 0 if there are none.
double Quantile(std::vector<double> values, double share) {
  if (values.empty()) return 0;
  const auto nth =
      values.begin() + static_cast<int64_t>(share * static_cast<double>(values.size()));
  std::ranges::nth_element(values, nth);
  return *nth;
}

using Figures = std::vector<std::pair<std::string, double>>;

Figures FiguresOf(const Measurement& measurement) {
  const Samples& samples = measurement.samples;
  std::vector<double> beyond(samples.kernels.size());
  std::ranges::transform(samples.round_trips, samples.kernels, beyond.begin(), std::minus());
  const auto steps = static_cast<double>(beyond.size());
  const double per_byte = Quantile(samples.appends, 0.5);
  return {{"clients", measurement.clients},
          {"steps", steps},
          {"refused", samples.refused},
          {"tokens_per_s", steps * static_cast<double>(measurement.batch) / measurement.seconds},
          {"p50_us", 1e6 * Quantile(samples.round_trips, 0.5)},
          {"p99_us", 1e6 * Quantile(samples.round_trips, 0.99)},
          {"kernels_us", 1e6 * Quantile(samples.kernels, 0.5)},
          {"over_kernels_us", 1e6 * Quantile(beyond, 0.5)},
          {"append_gb_per_s", per_byte > 0 ? 1e-9 / per_byte : 0}};
}

}  // namespace

std::string Table(std::span<const Measurement> sweep) {
  std::string header;
  std::string rows;
  for (const Measurement& measurement : sweep) {
    header.clear();
    for (const auto& [name, value] : FiguresOf(measurement)) {
      const int width = std::max<int>(10, static_cast<int>(name.size()) + 2);
      const bool is_count = name.find('_') == std::string::npos;
      absl::StrAppendFormat(&header, "%*s", width, name);
      absl::StrAppendFormat(&rows, "%*.*f", width, is_count ? 0 : 1, value);
    }
    rows += '\n';
  }
  return absl::StrCat(header, "\n", rows);
}

std::string Json(std::span<const Measurement> sweep) {
  const auto member = [](std::string* out, const Figures::value_type& figure) {
    absl::StrAppendFormat(out, "\"%s\": %.9g", figure.first, figure.second);
  };
  const auto object = [&](std::string* out, const Measurement& measurement) {
    absl::StrAppend(out, "{", absl::StrJoin(FiguresOf(measurement), ", ", member), "}");
  };
  return absl::StrCat("[", absl::StrJoin(sweep, ",\n ", object), "]\n");
}

}  // namespace winnow::load
