#include "winnow/flags.h"

#include <gtest/gtest.h>

#include <optional>

namespace winnow {
namespace {

// The value as it is printed again, or nothing if it was refused.
template <typename T>
std::optional<std::string> Parsed(const char* text) {
  T value;
  std::string error;
  if (!AbslParseFlag(text, &value, &error)) return std::nullopt;
  return AbslUnparseFlag(value);
}

TEST(FlagsTest, SizesAsPeopleWriteThem) {
  for (const char* text :
       {"8GiB", "8 GiB", "8g", "8G", "8Gi", " 8gib\r\n", "8192m", "8589934592"}) {
    EXPECT_EQ(Parsed<ByteSize>(text), "8GiB") << text;
  }
  EXPECT_EQ(Parsed<ByteSize>("1.5GB"), "1500000000");
  EXPECT_EQ(Parsed<ByteSize>("0.5 GiB"), "512MiB");
  EXPECT_EQ(Parsed<ByteSize>("100B"), "100");
  for (const char* text : {"", "GiB", "-1g", "8x", "8ib", "nan", "1e30", "8,5g"}) {
    EXPECT_EQ(Parsed<ByteSize>(text), std::nullopt) << text;
  }
}

TEST(FlagsTest, Counts) {
  for (const char* text : {"131072", "128K", "128 k"}) EXPECT_EQ(Parsed<Count>(text), "131072");
  for (const char* text : {"", "-1", "1GB"}) EXPECT_EQ(Parsed<Count>(text), std::nullopt) << text;
}

TEST(FlagsTest, Times) {
  for (const char* text : {"90", "90s", "1.5m", "1m 30s"})
    EXPECT_EQ(Parsed<TimeSpan>(text), "1m30s") << text;
  EXPECT_EQ(Parsed<TimeSpan>("soon"), std::nullopt);
}

TEST(FlagsTest, Devices) {
  EXPECT_EQ(Parsed<Device>("CPU"), "cpu");
  EXPECT_EQ(Parsed<Device>("cuda"), "cuda:0");
  EXPECT_EQ(Parsed<Device>("cuda:3"), "cuda:3");
  for (const char* text : {"", "gpu", "cuda:", "cuda:-1"})
    EXPECT_EQ(Parsed<Device>(text), std::nullopt) << text;
}

}  // namespace
}  // namespace winnow
