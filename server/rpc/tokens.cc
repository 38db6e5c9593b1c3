#include "server/rpc/tokens.h"

#include <openssl/crypto.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "server/engine/requests/check.h"

namespace winnow {
namespace {

constexpr int kLeastTokenBytes = 16;
constexpr int kMostTokenBytes = 4096;
constexpr int kMostTenantBytes = 64;

}  // namespace

bool Tokens::SameSecret::operator()(const std::string& secret, const std::string& guess) const {
  return secret.size() == guess.size() &&
         CRYPTO_memcmp(secret.data(), guess.data(), secret.size()) == 0;
}

absl::StatusOr<Tokens> Tokens::Parse(absl::string_view text) {
  if (absl::StrContains(text, '\0')) return Invalid("it must be UTF-8, and has a zero byte");
  absl::ConsumePrefix(&text, "\xEF\xBB\xBF");
  Tokens tokens;
  const std::string lines = absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
  for (int number = 0; const absl::string_view line : absl::StrSplit(lines, '\n')) {
    ++number;
    std::vector<absl::string_view> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    words.erase(std::ranges::find(words, '#', [](auto word) { return word[0]; }), words.end());
    if (words.empty()) continue;
    if (const absl::Status status = tokens.Add(words); !status.ok()) {
      return Invalid("line %d: %s", number, status.message());
    }
  }
  if (tokens.grants_.empty()) return Invalid("it has no token, and must have at least one");
  const std::string& some_tenant = tokens.grants_.begin()->second->identity.tenant;
  const bool sole = std::ranges::all_of(tokens.grants_, [&](const auto& entry) {
    return entry.second->identity.tenant == some_tenant;
  });
  for (const auto& [token, grant] : tokens.grants_) grant->identity.sole_tenant = sole;
  return tokens;
}

absl::Status Tokens::Add(const std::vector<absl::string_view>& words) {
  const bool admin = words.size() == 3 && absl::EqualsIgnoreCase(words[2], "admin");
  if (words.size() != 2 && !admin) {
    return Invalid("it has %d words, and must be TOKEN TENANT, or TOKEN TENANT admin",
                   words.size());
  }
  const absl::string_view token = words[0];
  const absl::string_view tenant = words[1];
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the length of the token", std::ssize(token), kLeastTokenBytes, kMostTokenBytes));
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the length of the tenant", std::ssize(tenant), 1, kMostTenantBytes));
  if (!std::ranges::all_of(token, absl::ascii_isgraph))
    return Invalid("the token must be printable ASCII");
  if (!std::ranges::all_of(tenant, absl::ascii_isgraph))
    return Invalid("the tenant must be printable ASCII");
  std::shared_ptr<Grant> grant(new Grant{{std::string(tenant), admin}});
  if (grants_.emplace(std::string(token), std::move(grant)).second) return absl::OkStatus();
  return Invalid("its token is on an earlier line too, and may appear only once");
}

std::shared_ptr<const Tokens::Grant> Tokens::Find(absl::string_view token) const {
  const auto found = grants_.find(std::string(token));
  return found == grants_.end() ? nullptr : found->second;
}

void Tokens::Replace(Tokens newer) {
  for (const auto& [token, grant] : grants_) {
    const auto found = newer.grants_.find(token);
    if (found != newer.grants_.end() && found->second->identity == grant->identity) {
      found->second = grant;
    } else {
      grant->revoked = true;
    }
  }
  *this = std::move(newer);
}

}  // namespace winnow
