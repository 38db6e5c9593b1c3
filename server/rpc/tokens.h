#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/options.h"

namespace winnow {

// Bearer tokens, and whom each names.
class Tokens {
 public:
  // A line is "TOKEN TENANT", "TOKEN TENANT admin", blank, or a comment from "#" on. Errors repeat
  // nothing of the text, since a token may be in the wrong column.
  static absl::StatusOr<Tokens> Parse(absl::string_view text);

  std::optional<Identity> Identify(absl::string_view token) const;

 private:
  struct Entry {
    std::string token;
    Identity identity;
  };

  absl::Status Add(const std::vector<absl::string_view>& words);

  std::vector<Entry> entries_;
};

}  // namespace winnow
