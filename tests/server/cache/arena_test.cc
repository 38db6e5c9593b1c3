#include <gtest/gtest.h>

#include <map>
#include <memory>
#include <random>

#include "server/cache/account.h"

namespace winnow {
namespace {

constexpr int64_t kKiB = 1024;

class ArenaTest : public testing::Test {
 protected:
  std::vector<std::byte> memory_ = std::vector<std::byte>(4096 * kKiB);
  Arena arena_{memory_};
  Account account_{arena_, "memory"};
};

TEST_F(ArenaTest, APageLivesUntilItsLastReference) {
  Page page = *account_.Allocate(1000);
  EXPECT_FALSE(page.shared());
  Page copy = page;
  EXPECT_TRUE(page.shared());
  page = {};
  EXPECT_FALSE(copy.shared());
  EXPECT_EQ(arena_.free_bytes(), arena_.total_bytes() - 1024);
  copy = {};
  EXPECT_EQ(arena_.pages_in_use(), 0);
}

TEST_F(ArenaTest, WhatPagesLeaveServesAnySize) {
  std::vector<Page> pages;
  for (auto page = account_.Allocate(kKiB); page.ok(); page = account_.Allocate(kKiB))
    pages.push_back(*page);
  EXPECT_EQ(pages.size(), 4096);
  EXPECT_TRUE(absl::IsResourceExhausted(account_.Allocate(256).status()));
  pages.clear();
  EXPECT_TRUE(account_.Allocate(arena_.total_bytes()).ok());
  EXPECT_FALSE(account_.Allocate(arena_.total_bytes() + 1).ok());
}

TEST_F(ArenaTest, TheGapsBetweenSurvivorsServeAnotherSize) {
  std::vector<Page> pages;
  while (pages.size() < 256) pages.push_back(*account_.Allocate(16 * kKiB));
  for (size_t i = 0; i < pages.size(); ++i) {
    if (i % 16 != 0) pages[i] = {};
  }
  EXPECT_EQ(arena_.CountRoomFor(40 * kKiB), 16 * 6);
  for (int i = 0; i < 16 * 6; ++i) pages.push_back(*account_.Allocate(40 * kKiB));
  EXPECT_EQ(arena_.free_bytes(), 0);
}

TEST_F(ArenaTest, RandomPagesNeverOverlap) {
  std::mt19937 random(1);
  std::map<Address, std::pair<Page, int64_t>> live;
  constexpr std::array<int64_t, 6> kSizes = {256,       1000,      18 * kKiB,
                                             64 * kKiB, 65 * kKiB, 300 * kKiB};
  for (int step = 0; step < 20'000; ++step) {
    const int64_t bytes = kSizes[random() % kSizes.size()];
    const auto page = random() % 2 == 0 ? account_.Allocate(bytes) : absl::CancelledError();
    if (page.ok()) {
      const auto [at, is_new] = live.emplace(page->address(), std::pair(*page, bytes));
      ASSERT_TRUE(is_new);
      const auto next = std::next(at);
      ASSERT_LE(at->first + bytes,
                next == live.end() ? memory_.data() + memory_.size() : next->first);
      if (at != live.begin()) {
        ASSERT_LE(std::prev(at)->first + std::prev(at)->second.second, at->first);
      }
    } else if (!live.empty() && random() % 8 != 0) {
      live.erase(std::next(live.begin(), static_cast<int>(random() % live.size())));
    }
    ASSERT_EQ(arena_.pages_in_use(), live.size());
  }
  live.clear();
  EXPECT_EQ(arena_.free_bytes(), arena_.total_bytes());
}

}  // namespace
}  // namespace winnow
