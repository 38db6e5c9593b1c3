#include "server/rpc/tokens.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "server/engine/check.h"

namespace winnow {
namespace {

constexpr int kLeastTokenBytes = 16;
constexpr int kMostTokenBytes = 4096;
constexpr int kMostTenantBytes = 64;

// Its time does not tell how much of a guess was right.
bool SameSecret(absl::string_view secret, absl::string_view guess) {
  if (secret.size() != guess.size()) return false;
  int difference = 0;
  for (size_t i = 0; i < secret.size(); ++i) difference |= secret[i] ^ guess[i];
  return difference == 0;
}

}  // namespace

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
  if (tokens.entries_.empty()) return Invalid("it has no token, and must have at least one");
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
  if (Identify(token))
    return Invalid("its token is on an earlier line too, and may appear only once");
  entries_.push_back({std::string(token), {std::string(tenant), admin}});
  return absl::OkStatus();
}

std::optional<Identity> Tokens::Identify(absl::string_view token) const {
  for (const Entry& entry : entries_) {
    if (SameSecret(entry.token, token)) return entry.identity;
  }
  return std::nullopt;
}

}  // namespace winnow
