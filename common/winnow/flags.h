// The command lines of Winnow's programs, and the values that their flags take.
#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"

namespace winnow {

// Exits if they are wrong, or ask for help or the version.
void ParseFlags(int argc, char** argv, const std::string& program, const char* purpose);

// "8GiB", "8 GiB", "8g" and "8Gi" are 8 * 2^30 bytes; "8GB" is 8 * 10^9. Case does not matter.
struct ByteSize {
  int64_t bytes = 0;
};
bool AbslParseFlag(absl::string_view text, ByteSize* size, std::string* error);
std::string AbslUnparseFlag(ByteSize size);

// "131072", "128K" or "1M", in powers of 1,024.
struct Count {
  int64_t value = 0;
};
bool AbslParseFlag(absl::string_view text, Count* count, std::string* error);
std::string AbslUnparseFlag(Count count);

// "90", which is in seconds, or with units: "90s", "1.5m", "1h30m".
struct TimeSpan {
  double seconds = 0;
};
bool AbslParseFlag(absl::string_view text, TimeSpan* span, std::string* error);
std::string AbslUnparseFlag(TimeSpan span);

// "auto", "cpu", "cuda" or "cuda:N".
struct Device {
  enum class Kind : uint8_t { kAuto, kCpu, kCuda };
  Kind kind = Kind::kAuto;
  int ordinal = 0;
};
bool AbslParseFlag(absl::string_view text, Device* device, std::string* error);
std::string AbslUnparseFlag(Device device);

}  // namespace winnow
