#include "tests/server/engine/engine_fixture.h"
#include "winnow/status.h"

namespace winnow {
namespace {

using std::chrono::seconds;

TEST_F(EngineTest, AnyUseRenewsALease) {
  const std::string idle = Create();
  const std::string used = Create();
  EXPECT_EQ(ExpiredAfter(seconds(59)), 0);
  EXPECT_TRUE(Use(used).ok());
  EXPECT_EQ(ExpiredAfter(seconds(2)), 1);
  EXPECT_TRUE(IsSequenceLost(Use(idle)));
  EXPECT_EQ(ExpiredAfter(seconds(57)), 0);
  EXPECT_EQ(ExpiredAfter(seconds(2)), 1);
}

TEST_F(EngineTest, ASequenceMayAskForALongerLease) {
  Create(3600);
  EXPECT_EQ(ExpiredAfter(seconds(3599)), 0);
  EXPECT_EQ(ExpiredAfter(seconds(2)), 1);
}

TEST_F(EngineTest, PartsLandTogetherAndOnce) {
  const std::string handle = Create();
  ASSERT_TRUE(AppendWhole(Append(handle, 0, 5, 1), 9).ok());
  const auto unchanged = [&] {
    EXPECT_EQ(Keys(handle), Rows(5, 9));
    return absl::OkStatus();
  };
  EXPECT_TRUE(AppendParts(Append(handle, 5, 100, 2), {3, 90, 7}, unchanged).ok());
  EXPECT_TRUE(AppendParts(Append(handle, 5, 100, 2), {100}).ok());
  EXPECT_EQ(Keys(handle), Rows(5, 9) + Rows(3, 1) + Rows(90, 2) + Rows(7, 3));
}

TEST_F(EngineTest, PartsThatGoWrongLeaveNoTrace) {
  const std::string handle = Create();
  ASSERT_TRUE(AppendWhole(Append(handle, 0, 5, 1), 9).ok());
  const int64_t pages = PagesInUse();
  const v1::AppendRequest request = Append(handle, 5, 100, 2);
  EXPECT_EQ(AppendParts(request, {50, 49}).message(),
            "the parts have 99 tokens, and must have 100");
  EXPECT_EQ(AppendParts(request, {50, 51}).message(),
            "part.tokens is 51, and must be from 0 to 50");
  EXPECT_TRUE(
      absl::IsAborted(AppendParts(request, {50, 50}, [] { return absl::AbortedError(""); })));
  EXPECT_EQ(PagesInUse(), pages);
  EXPECT_EQ(Keys(handle), Rows(5, 9));
}

TEST_F(EngineTest, AWriteThatOvertakesPartsWins) {
  const std::string handle = Create();
  const absl::Status status = AppendParts(Append(handle, 0, 100, 2), {50, 50},
                                          [&] { return AppendWhole(Append(handle, 0, 5, 1), 9); });
  EXPECT_EQ(status.message(), "item 0: layer 0 was changed while the parts arrived");
  EXPECT_EQ(Keys(handle), Rows(5, 9));
}

TEST_F(EngineTest, TheQueueIsBoundedInBytes) {
  const std::string handle = Create();
  {
    const Quota::Hold other = *engine_->host_memory().queue.Take({}, 1000 << 10);
    EXPECT_TRUE(absl::IsResourceExhausted(AppendWhole(Append(handle, 0, 1000, 1), 1)));
    EXPECT_TRUE(AppendWhole(Append(handle, 0, 10, 1), 1).ok());
  }
  // Alone, a request may be larger than the bound.
  EXPECT_TRUE(AppendWhole(Append(handle, 10, 20'000, 2), 1).ok());
}

TEST(QuotaTest, EachTenantLeavesRoomForOthers) {
  Quota quota({"places", "flag", 100});
  const auto take_all = [&](const Identity& identity) {
    Quota::Hold hold(quota, identity);
    while (hold.Add(1).ok()) {
    }
    return hold;
  };
  EXPECT_EQ(take_all({}).amount(), 100);
  const Quota::Hold first = take_all({.tenant = "a", .sole_tenant = false});
  const Quota::Hold second = take_all({.tenant = "b", .sole_tenant = false});
  EXPECT_EQ(first.amount(), 75);
  EXPECT_EQ(second.amount(), 18);
  EXPECT_EQ(take_all({.tenant = "c", .sole_tenant = false}).amount(), 5);
  EXPECT_EQ(quota.used(), 93);
}

TEST_F(EngineTest, ARequestNeedsItsOwnKindOfResponse) {
  v1::DeleteCacheResponse response;
  EXPECT_TRUE(absl::IsUnimplemented(Execute(v1::ListCachesRequest(), response)));
}

}  // namespace
}  // namespace winnow
