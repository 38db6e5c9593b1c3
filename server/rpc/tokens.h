#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/engine/tenants/quota.h"

namespace winnow {

// Bearer tokens, and whom each names.
class Tokens {
 public:
  struct Grant {
    Identity identity;
    std::atomic<bool> revoked = false;
  };

  // A line is "TOKEN TENANT", "TOKEN TENANT admin", blank, or a comment from "#" on. Errors repeat
  // nothing of the text, since a token may be in the wrong column.
  static absl::StatusOr<Tokens> Parse(absl::string_view text);

  // Null for an unknown token.
  std::shared_ptr<const Grant> Find(absl::string_view token) const;
  // Takes on the newer ones. Grants that they lack, or that differ there, are revoked.
  void Replace(Tokens newer);

 private:
  // Its time does not tell how much of a guess was right.
  struct SameSecret {
    bool operator()(const std::string& secret, const std::string& guess) const;
  };

  absl::Status Add(const std::vector<absl::string_view>& words);

  absl::flat_hash_map<std::string, std::shared_ptr<Grant>, absl::Hash<std::string>, SameSecret>
      grants_;
};

}  // namespace winnow
