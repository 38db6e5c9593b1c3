#include "server/rpc/tokens.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace winnow {
namespace {

TEST(TokensTest, AnyEditorsFileWorks) {
  for (const char* text : {
           "0123456789abcdef ads\n0123456789#bcdeg ops admin\n",
           "\xEF\xBB\xBF"
           "0123456789abcdef ads\r\n0123456789#bcdeg ops admin",
           "# Ours.\r\r\t0123456789abcdef \t ads # A team.\r0123456789#bcdeg ops ADMIN \n\n",
       }) {
    const absl::StatusOr<Tokens> tokens = Tokens::Parse(text);
    ASSERT_TRUE(tokens.ok()) << tokens.status();
    EXPECT_EQ(tokens->Find("0123456789abcdef")->identity, (Identity{"ads", false, false}));
    EXPECT_EQ(tokens->Find("0123456789#bcdeg")->identity, (Identity{"ops", true, false}));
    for (const char* other :
         {"", "ads", "0123456789abcde", "0123456789abcdefg", "0123456789ABCDEF"}) {
      EXPECT_FALSE(tokens->Find(other));
    }
  }
}

TEST(TokensTest, AnErrorNamesTheLineAndNoSecret) {
  const std::pair<std::string, std::string> cases[] = {
      {"# Nothing.\n", "it has no token"},
      {"\nsecret-secret-secret", "line 2: it has 1 words"},
      {"secret-secret-secret ads root", "line 1: it has 3 words"},
      {"ads secret-secret-secret", "line 1: the length of the token is 3, and must be from 16"},
      {"secret-secret-secr\xC3\xA9t ads", "line 1: the token must be printable ASCII"},
      {"secret-secret-secret a\nsecret-secret-secret b", "line 2: its token is on an earlier line"},
      {std::string("\xFF\xFEs\0e\0", 6), "it must be UTF-8"},
  };
  for (const auto& [text, message] : cases) {
    const std::string error(Tokens::Parse(text).status().message());
    EXPECT_THAT(error, testing::StartsWith(message));
    EXPECT_THAT(error, testing::Not(testing::HasSubstr("secret")));
  }
}

}  // namespace
}  // namespace winnow
