#pragma once

#include <span>
#include <string>

#include "front_end.h"

namespace winnow::load {

// One point of a sweep, with the samples of all its clients.
struct Measurement {
  int clients;
  int64_t batch;
  double seconds;
  Samples samples;
};

std::string Table(std::span<const Measurement> sweep);
std::string Json(std::span<const Measurement> sweep);

}  // namespace winnow::load
