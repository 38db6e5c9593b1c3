// Sequences that end while the device is using them.
#include <future>
#include <random>
#include <thread>

#include "tests/server/engine/engine_fixture.h"
#include "tests/support/wrapped_backend.h"
#include "winnow/status.h"

namespace winnow {
namespace {

// Its steps stay in flight while it is held.
class HeldBackend final : public WrappedBackend {
 public:
  absl::StatusOr<std::optional<double>> Collect() override {
    if (!held) return WrappedBackend::Collect();
    waiting = true;
    waiting.notify_all();
    return std::nullopt;
  }

  std::atomic<bool> held = false;
  std::atomic<bool> waiting = false;
};

class RaceTest : public EngineTest {
 protected:
  explicit RaceTest(std::unique_ptr<HeldBackend>&& backend = std::make_unique<HeldBackend>())
      : RaceTest(*backend, std::move(backend)) {}

  // Runs `meanwhile` while an append to a new sequence is on the device, which must keep its pages.
  void DuringAnAppend(absl::FunctionRef<void(const std::string&)> meanwhile,
                      const CallOptions& call = {}) {
    const std::string handle = Create();
    backend_.held = true;
    auto append = std::async(std::launch::async,
                             [&] { return AppendWhole(Append(handle, 0, 500, 1), 1, call); });
    backend_.waiting.wait(false);
    const int64_t pages = PagesInUse();
    EXPECT_GT(pages, 0);
    meanwhile(handle);
    EXPECT_EQ(PagesInUse(), pages);
    backend_.held = false;
    EXPECT_TRUE(append.get().ok());
  }

  absl::Status Release(const std::string& handle) {
    v1::ReleaseSequencesRequest request;
    request.add_sequences(handle);
    v1::ReleaseSequencesResponse response;
    return Execute(request, response);
  }

  int64_t EvictAll() {
    v1::EvictSequencesRequest request;
    request.mutable_filter()->set_cache("c");
    v1::EvictSequencesResponse response;
    EXPECT_TRUE(Execute(request, response).ok());
    return response.evicted();
  }

  absl::Status Attend(const std::string& handle, float expected, const CallOptions& call) {
    v1::AttendRequest request;
    request.set_cache("c");
    request.add_items()->set_sequence(handle);
    request.mutable_items(0)->set_tokens(1);
    request.mutable_options()->mutable_selection()->set_budget(256);
    *request.mutable_q() = Append(handle, 0, 1, 1).k();
    request.mutable_q()->set_data(Rows(1, 0));
    v1::AttendResponse response;
    WINNOW_RETURN_IF_ERROR(Execute(request, response, call));
    float output = 0;
    std::memcpy(&output, response.result().output().data().data(), sizeof output);
    EXPECT_NEAR(output, expected, 1e-3);
    return absl::OkStatus();
  }

  void TearDown() override {
    // An audit may still be running.
    engine_->Stop();
    const Usage::Tier pool = engine_->usage().device;
    EXPECT_EQ(pool.pages, 0);
    EXPECT_EQ(pool.free_bytes, pool.total_bytes);
  }

 private:
  RaceTest(HeldBackend& backend, std::unique_ptr<HeldBackend>&& owner)
      : EngineTest(std::move(owner)), backend_(backend) {}

  HeldBackend& backend_;
};

TEST_F(RaceTest, ReleasesWaitForTheDevice) {
  std::array<std::future<absl::Status>, 2> releases;
  DuringAnAppend([&](const std::string& handle) {
    for (auto& release : releases) {
      release = std::async(std::launch::async, [=, this] { return Release(handle); });
      EXPECT_EQ(release.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
    }
  });
  for (auto& release : releases) EXPECT_TRUE(release.get().ok());
}

TEST_F(RaceTest, ALeaseDoesNotEndUnderALaunch) {
  DuringAnAppend([&](const std::string&) { EXPECT_EQ(ExpiredAfter(std::chrono::seconds(61)), 0); });
  EXPECT_EQ(ExpiredAfter(std::chrono::seconds(61)), 1);
}

TEST_F(RaceTest, ACancelledWriteThatIsAllStagedLandsWhole) {
  std::atomic<bool> cancelled = false;
  std::string written;
  const auto cancel = [&](const std::string& handle) {
    written = handle;
    cancelled = true;
    ExpiredAfter(std::chrono::seconds(1));
  };
  DuringAnAppend(cancel, {.cancelled = [&] { return cancelled.load(); }});
  EXPECT_EQ(Keys(written), Rows(500, 1));
  EXPECT_TRUE(Release(written).ok());
}

TEST_F(RaceTest, AnEvictedSequenceKeepsItsPagesUntilItsLaunchEnds) {
  DuringAnAppend([&](const std::string&) { EXPECT_EQ(EvictAll(), 1); });
}

TEST_F(RaceTest, SoDoesOneWhoseCacheIsDeleted) {
  DuringAnAppend([&](const std::string&) {
    v1::DeleteCacheRequest request;
    request.set_name("c");
    request.set_force(true);
    v1::DeleteCacheResponse response;
    EXPECT_TRUE(Execute(request, response).ok());
  });
}

// Each thread's sequences hold its own number, so a page that changed hands early would show.
TEST_F(RaceTest, EverythingAtOnce) {
  std::atomic<int> answers = 0;
  const auto work = [&](int own) {
    std::minstd_rand random(own);
    const auto number = static_cast<float>(own);
    while (answers < 500) {
      const std::string handle = Create();
      const CallOptions call = {.cancelled = [gone = random() % 4 == 0] { return gone; }};
      absl::Status status =
          AppendWhole(Append(handle, 0, 300 + static_cast<int>(random() % 700), 1), number, call);
      if (status.ok()) status = Attend(handle, number, call);
      EXPECT_TRUE(status.ok() || absl::IsCancelled(status) || IsSequenceLost(status)) << status;
      answers += status.ok() ? 1 : 0;
      if (random() % 2 == 0) Release(handle).IgnoreError();
      if (random() % 16 == 0) EvictAll();
      if (random() % 4 == 0) ExpiredAfter(std::chrono::seconds(20));
      EXPECT_TRUE(engine_->health().ok());
    }
  };
  {
    std::vector<std::jthread> threads;
    for (const int own : {1, 2, 3, 4}) threads.emplace_back(work, own);
  }
  EvictAll();
}

}  // namespace
}  // namespace winnow
