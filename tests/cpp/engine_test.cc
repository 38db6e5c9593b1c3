// The engine as a library, with no transport and a clock that the test moves.
#include "server/engine/engine.h"

#include <gtest/gtest.h>

#include "server/engine/check.h"
#include "winnow/status.h"
#include "winnow/v1/cache.pb.h"

namespace winnow {
namespace {

using std::chrono::seconds;

class EngineTest : public testing::Test {
 protected:
  void SetUp() override {
    v1::CreateCacheRequest request;
    request.set_name("c");
    v1::CacheSpec& spec = *request.mutable_spec();
    spec.set_layers(1);
    spec.set_kv_heads(1);
    spec.set_head_dim(8);
    spec.set_dtype(v1::D_TYPE_FLOAT32);
    v1::CreateCacheResponse response;
    ASSERT_TRUE(engine_->Execute(request, response).ok());
  }

  std::string Create(std::optional<double> lease_seconds = {}) {
    v1::CreateSequencesRequest request;
    request.set_cache("c");
    request.set_count(1);
    if (lease_seconds) request.set_lease_seconds(*lease_seconds);
    v1::CreateSequencesResponse response;
    EXPECT_TRUE(engine_->Execute(request, response).ok());
    return response.sequences(0).handle();
  }

  absl::Status Use(const std::string& handle) {
    v1::ReadSequenceRequest request;
    request.set_sequence(handle);
    v1::ReadSequenceResponse response;
    return engine_->Execute(request, response);
  }

  // Tokens of 8 channels, all equal to `value`.
  static std::string Rows(int64_t tokens, float value) {
    const std::vector<float> numbers(8 * tokens, value);
    return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(float)};
  }

  // Without data.
  static v1::AppendRequest Append(const std::string& handle, int position, int tokens, int serial) {
    v1::AppendRequest request;
    request.set_cache("c");
    v1::Item& item = *request.add_items();
    item.set_sequence(handle);
    item.set_tokens(tokens);
    item.set_position(position);
    item.set_serial(serial);
    Describe(*request.mutable_k(), "k", DType::kFloat32, {tokens, 1, 8}).IgnoreError();
    *request.mutable_v() = request.k();
    return request;
  }

  absl::Status AppendWhole(v1::AppendRequest request, float value) {
    request.mutable_k()->set_data(Rows(request.k().shape(0), value));
    *request.mutable_v() = request.k();
    v1::AppendResponse response;
    return engine_->Execute(request, response);
  }

  // The nth part's numbers are all n. `between` runs before each but the first.
  absl::Status AppendParts(const v1::AppendRequest& request, const std::vector<int>& sizes,
                           const std::function<absl::Status()>& between = absl::OkStatus) {
    size_t sent = 0;
    v1::Part part;
    std::vector<float> region(4096);
    const auto next = [&]() -> absl::StatusOr<const v1::Part*> {
      if (sent == sizes.size()) return nullptr;
      if (sent > 0) WINNOW_RETURN_IF_ERROR(between());
      part.set_tokens(sizes[sent++]);
      std::ranges::fill(region, static_cast<float>(sent));
      return &part;
    };
    return engine_->Append(
        request, next,
        {.region = {std::as_writable_bytes(std::span(region)), nullptr, 4 * region.size()}});
  }

  std::string Keys(const std::string& handle) {
    v1::ReadSequenceRequest request;
    request.set_sequence(handle);
    v1::ReadSequenceResponse response;
    EXPECT_TRUE(engine_->Execute(request, response).ok());
    return response.k().data();
  }

  int64_t PagesInUse() {
    v1::GetStatusResponse response;
    EXPECT_TRUE(engine_->Execute(v1::GetStatusRequest(), response).ok());
    return response.pages_in_use();
  }

  int64_t ExpiredAfter(seconds time) {
    now_ += time;
    return engine_->ExpireLeases();
  }

  Clock::time_point now_;
  std::unique_ptr<Engine> engine_ = *Engine::Create(
      CreateCpuBackend(),
      {.memory_bytes = 64 << 20, .max_queue_bytes = 1 << 20, .lease = seconds(60), .now = [this] {
         return now_;
       }});
};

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
    Quota::Hold other(engine_->quota());
    ASSERT_TRUE(other.GrowTo(1000 << 10).ok());
    EXPECT_TRUE(absl::IsResourceExhausted(AppendWhole(Append(handle, 0, 1000, 1), 1)));
    EXPECT_TRUE(AppendWhole(Append(handle, 0, 10, 1), 1).ok());
  }
  // Alone, a request may be larger than the bound.
  EXPECT_TRUE(AppendWhole(Append(handle, 10, 20'000, 2), 1).ok());
}

TEST_F(EngineTest, ARequestNeedsItsOwnKindOfResponse) {
  v1::DeleteCacheResponse response;
  EXPECT_TRUE(absl::IsUnimplemented(engine_->Execute(v1::ListCachesRequest(), response)));
}

}  // namespace
}  // namespace winnow
