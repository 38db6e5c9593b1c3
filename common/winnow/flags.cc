#include "winnow/flags.h"

#include <cmath>
#include <cstdlib>
#include <iostream>

#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace winnow {
namespace {

std::string Tidy(absl::string_view text) {
  return absl::AsciiStrToLower(absl::StrReplaceAll(absl::StripAsciiWhitespace(text), {{" ", ""}}));
}

}  // namespace

void ParseFlags(int argc, char** argv, const std::string& program, const char* purpose) {
  absl::SetProgramUsageMessage(purpose);
  absl::SetFlagsUsageConfig({
      .contains_help_flags =
          [](absl::string_view file) { return !absl::StrContains(file, "absl/"); },
      .version_string = [=] { return program + " " WINNOW_VERSION "\n"; },
  });
  if (const std::vector<char*> rest = absl::ParseCommandLine(argc, argv); rest.size() > 1) {
    std::cerr << program << ": \"" << absl::Utf8SafeCEscape(rest[1])
              << "\" is no flag: see --help\n";
    std::quick_exit(EXIT_FAILURE);
  }
  // Distributions build Abseil with this debugging aid on, and it slows every lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

bool AbslParseFlag(absl::string_view text, ByteSize* size, std::string* error) {
  const std::string tidy = Tidy(text);
  absl::string_view rest = tidy;
  const bool has_b = absl::ConsumeSuffix(&rest, "b");
  const bool has_i = absl::ConsumeSuffix(&rest, "i");
  const size_t power = rest.empty() ? 0 : absl::string_view("kmgt").find(rest.back()) + 1;
  if (power > 0) rest.remove_suffix(1);

  double number = 0;
  if (absl::SimpleAtod(rest, &number) && (power > 0 || !has_i)) {
    number *= std::pow(has_b && !has_i ? 1000 : 1024, power);
    if (number >= 0 && number < 0x1p62) {
      size->bytes = std::llround(number);
      return true;
    }
  }
  *error = "it must be a size such as 8GiB, 512m or 1.5GB";
  return false;
}

std::string AbslUnparseFlag(ByteSize size) {
  if (size.bytes % (1 << 30) == 0) return absl::StrCat(size.bytes >> 30, "GiB");
  if (size.bytes % (1 << 20) == 0) return absl::StrCat(size.bytes >> 20, "MiB");
  return absl::StrCat(size.bytes);
}

bool AbslParseFlag(absl::string_view text, Count* count, std::string* error) {
  if (ByteSize size; !absl::EndsWith(Tidy(text), "b") && AbslParseFlag(text, &size, error)) {
    count->value = size.bytes;
    return true;
  }
  *error = "it must be a number such as 4096, 128K or 1M";
  return false;
}

std::string AbslUnparseFlag(Count count) { return absl::StrCat(count.value); }

bool AbslParseFlag(absl::string_view text, TimeSpan* span, std::string* error) {
  const std::string tidy = Tidy(text);
  absl::Duration duration;
  if (absl::ParseDuration(tidy, &duration) || absl::ParseDuration(tidy + "s", &duration)) {
    span->seconds = absl::ToDoubleSeconds(duration);
    return true;
  }
  *error = "it must be a time such as 90, 90s or 5m";
  return false;
}

std::string AbslUnparseFlag(TimeSpan span) {
  return absl::FormatDuration(absl::Seconds(span.seconds));
}

bool AbslParseFlag(absl::string_view text, Device* device, std::string* error) {
  const std::string tidy = Tidy(text);
  if (tidy == "auto" || tidy == "cpu") {
    *device = {.kind = tidy == "auto" ? Device::Kind::kAuto : Device::Kind::kCpu};
    return true;
  }
  *device = {.kind = Device::Kind::kCuda};
  absl::string_view rest = tidy;
  if (rest == "cuda" || (absl::ConsumePrefix(&rest, "cuda:") &&
                         absl::SimpleAtoi(rest, &device->ordinal) && device->ordinal >= 0)) {
    return true;
  }
  *error = "it must be auto, cpu or cuda:N";
  return false;
}

std::string AbslUnparseFlag(Device device) {
  if (device.kind == Device::Kind::kCuda) return absl::StrCat("cuda:", device.ordinal);
  return device.kind == Device::Kind::kAuto ? "auto" : "cpu";
}

}  // namespace winnow
