// The engine as a library, with no transport and a clock that the test moves.
#include "server/engine/engine.h"

#include <gtest/gtest.h>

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

  int64_t ExpiredAfter(seconds time) {
    now_ += time;
    return engine_->ExpireLeases();
  }

  Clock::time_point now_;
  std::unique_ptr<Engine> engine_ = *Engine::Create(
      CreateCpuBackend(),
      {.memory_bytes = 1 << 20, .lease = seconds(60), .now = [this] { return now_; }});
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

TEST_F(EngineTest, ARequestNeedsItsOwnKindOfResponse) {
  v1::DeleteCacheResponse response;
  EXPECT_TRUE(absl::IsUnimplemented(engine_->Execute(v1::ListCachesRequest(), response)));
}

}  // namespace
}  // namespace winnow
