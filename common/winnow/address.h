// Network addresses, as users write them.
#pragma once

#include <netdb.h>

#include <array>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "winnow/invalid.h"

namespace winnow {

struct HostPort {
  // From HOST:PORT or [HOST]:PORT. `field` names it in errors.
  static absl::StatusOr<HostPort> Parse(absl::string_view field, absl::string_view address) {
    const auto fault = [&](absl::string_view what) {
      return Invalid("%s is \"%s\", and %s", field, absl::CEscape(address.substr(0, 256)), what);
    };
    if (absl::StrContains(address, "://")) return fault("must be HOST:PORT, with no scheme");
    const size_t colon = address.rfind(':');
    if (colon == 0 || colon == absl::string_view::npos) return fault("must be HOST:PORT");
    const absl::string_view digits = address.substr(colon + 1);
    int port = 0;
    if (!std::ranges::all_of(digits, absl::ascii_isdigit) || !absl::SimpleAtoi(digits, &port) ||
        port > 65535) {
      return fault("its port must be from 0 to 65535");
    }
    const absl::string_view host = address.substr(0, colon);
    return HostPort{std::string(absl::StripSuffix(absl::StripPrefix(host, "["), "]")), port};
  }

  std::string ToString() const {
    return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                        : absl::StrCat(host, ":", port);
  }

  std::string host;
  int port = 0;
};

inline bool IsUnixAddress(absl::string_view address) {
  return absl::StartsWith(address, "unix:") || absl::StartsWith(address, "unix-abstract:");
}

// Of a numeric address.
inline bool IsLoopback(absl::string_view number) {
  return absl::StartsWith(number, "127.") || number == "::1";
}

// A host's numeric addresses. None if it is unknown.
inline std::set<std::string> Resolve(const std::string& host, int family = AF_UNSPEC) {
  const addrinfo hints = {.ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) return {};
  std::set<std::string> numbers;
  for (const addrinfo* one = found; one != nullptr; one = one->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    getnameinfo(one->ai_addr, one->ai_addrlen, text.data(), text.size(), nullptr, 0,
                NI_NUMERICHOST);
    numbers.insert(text.data());
  }
  freeaddrinfo(found);
  return numbers;
}

}  // namespace winnow
