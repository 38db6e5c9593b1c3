#pragma once

#include <netdb.h>

#include <array>
#include <set>
#include <string>

#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"

namespace winnow {

// Of HOST:PORT or [HOST]:PORT.
inline std::string HostOf(absl::string_view address) {
  return std::string(
      absl::StripSuffix(absl::StripPrefix(address.substr(0, address.rfind(':')), "["), "]"));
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
