#include "server/engine/scheduling/scheduler.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cctype>
#include <future>
#include <thread>

#include "absl/synchronization/notification.h"
#include "tests/support/wrapped_backend.h"

namespace winnow {
namespace {

using testing::ElementsAre;

// Adds one entry to each of several launches, and logs its name when it does. With a name in upper
// case it is lengthy, and takes a whole slice each time.
class LoggingJob final : public Job {
 public:
  LoggingJob(char name, int launches, std::string& log)
      : name_(name), launches_(launches), log_(log) {}

  bool lengthy() const override { return std::isupper(name_) != 0; }
  absl::Status Start(State& /*state*/, Tenant& /*tenant*/, const Launch& /*launch*/) override {
    return absl::OkStatus();
  }
  bool Stage(Launch& launch) override {
    launch.copies.push_back({launch.Scratch(8), launch.Scratch(8), 8});
    log_ += name_;
    if (lengthy()) log_ += std::to_string(std::exchange(launch.allowance, 0));
    return --launches_ == 0;
  }
  void Undo() override { log_ += "undone"; }

 private:
  char name_;
  int launches_;
  std::string& log_;
};

// The CPU, but that a step is done only when nothing more can be started.
class SlowBackend final : public WrappedBackend {
 public:
  absl::Status Start(const LaunchParams& params) override {
    polls_ = 0;
    return WrappedBackend::Start(params);
  }
  absl::StatusOr<std::optional<double>> Collect() override {
    if (++polls_ < 10) return std::nullopt;
    polls_ = 0;
    return WrappedBackend::Collect();
  }

 private:
  int polls_ = 0;
};

class SchedulerTest : public testing::Test, public Observer {
 protected:
  explicit SchedulerTest(std::unique_ptr<Backend> backend = CreateCpuBackend())
      : backend_(std::move(backend)) {}

  void OnLaunch(int /*requests*/, Seconds /*compute*/) override { log_ += '|'; }

  // Returns once the job is in line.
  void Submit(std::unique_ptr<Job> job, const std::vector<absl::string_view>& sequences = {},
              const CallOptions& call = {}) {
    results_.push_back(std::async(std::launch::async, [=, this, job = std::move(job)]() mutable {
      return scheduler_.Run(std::move(job), sequences, call).code();
    }));
    while (scheduler_.pending() < std::ssize(results_)) std::this_thread::yield();
  }
  void Submit(char name, int launches, const std::vector<absl::string_view>& sequences = {},
              const CallOptions& call = {}) {
    Submit(std::make_unique<LoggingJob>(name, launches, log_), sequences, call);
  }

  // Keeps the scheduler busy until Resume(), so that jobs pile up.
  void SetUp() override {
    absl::Notification busy;
    Submit(std::make_unique<ImmediateJob>([&](State&, Tenant&) {
      busy.Notify();
      resume_.WaitForNotification();
      return absl::OkStatus();
    }));
    busy.WaitForNotification();
  }

  // Returns the codes of the test's jobs.
  std::vector<absl::StatusCode> Resume() {
    resume_.Notify();
    std::vector<absl::StatusCode> codes;
    for (size_t i = 1; i < results_.size(); ++i) codes.push_back(results_[i].get());
    results_[0].wait();
    return codes;
  }

  std::string log_;
  std::atomic<Clock::time_point> now_;
  std::unique_ptr<Backend> backend_;
  State state_{{.memory_bytes = 0,
                .max_queue = 6,
                .slice_bytes = 1,
                .now = [this] { return now_.load(); },
                .observer = this},
               *backend_,
               nullptr};
  Scheduler scheduler_{state_, *Pipeline::CreateLaunches(*backend_, 1 << 20)};
  absl::Notification resume_;
  std::vector<std::future<absl::StatusCode>> results_;
};

using enum absl::StatusCode;

TEST_F(SchedulerTest, WhatArrivesMeanwhileSharesALaunch) {
  for (const char name : {'a', 'b', 'c'}) Submit(name, 1);
  EXPECT_THAT(Resume(), ElementsAre(kOk, kOk, kOk));
  EXPECT_EQ(log_, "abc|");
}

TEST_F(SchedulerTest, OrderHoldsPerSequenceAndOthersOvertake) {
  Submit('a', 3, {"x"});
  Submit('b', 1, {"x", "y"});
  Submit('c', 1, {"y"});
  Submit('d', 1, {"z"}, {.client = 1});
  Resume();
  EXPECT_EQ(log_, "a|da|a|b|c|");
}

TEST_F(SchedulerTest, SlicesAlternateWithDecodingAndNeverShareItsLaunch) {
  Submit('A', 3);
  for (const char name : {'b', 'c', 'd'}) Submit(name, 1, {"x"});
  Resume();
  EXPECT_EQ(log_, "A16|b|A1|c|A1|d|");
}

TEST_F(SchedulerTest, SlicesGrowOnceDecodingHasStopped) {
  Submit('a', 1);
  Resume();
  for (const int milliseconds : {99, 2}) {
    now_ = now_.load() + std::chrono::milliseconds(milliseconds);
    EXPECT_TRUE(scheduler_.Run(std::make_unique<LoggingJob>('B', 1, log_), {}, {}).ok());
  }
  EXPECT_EQ(log_, "a|B1|B16|");
}

TEST_F(SchedulerTest, ClientsTakeTurnsHoweverManyJobsTheyHave) {
  for (const char name : {'A', 'B', 'C'}) Submit(name, 1, {}, {.client = 1});
  Submit('X', 2, {}, {.client = 2});
  Resume();
  EXPECT_EQ(log_, "A16|X16|B16|X16|C16|");
}

TEST_F(SchedulerTest, AJobThatExpiresBehindAFullLaunchIsDropped) {
  Submit('A', 1, {"x"});
  Submit('B', 1, {}, {.deadline = now_.load() + std::chrono::seconds(1)});
  Submit(std::make_unique<ImmediateJob>([this](State&, Tenant&) {
           now_ = now_.load() + std::chrono::seconds(2);
           return absl::OkStatus();
         }),
         {"x"});
  EXPECT_THAT(Resume(), ElementsAre(kOk, kDeadlineExceeded, kOk));
  EXPECT_EQ(log_, "A16|");
}

class OverlapTest : public SchedulerTest {
 protected:
  OverlapTest() : SchedulerTest(std::make_unique<SlowBackend>()) {}
};

TEST_F(OverlapTest, TheNextSliceIsStagedWhileOneRuns) {
  Submit('A', 3);
  Resume();
  EXPECT_EQ(log_, "A16A16|A16||");
}

TEST_F(OverlapTest, WhileOthersDecodeOneSliceIsInFlight) {
  Submit('a', 1, {"x"});
  Submit('B', 3, {"x"});
  Resume();
  EXPECT_EQ(log_, "a|B1|B1|B1|");
}

TEST_F(OverlapTest, ASequenceWaitsForItsLaunchInFlight) {
  Submit('a', 1, {"x"});
  Submit('b', 1, {"x"});
  Resume();
  EXPECT_EQ(log_, "a|b|");
}

TEST_F(SchedulerTest, ExpiredAndCancelledJobsNeverStart) {
  Submit('a', 1, {}, {.deadline = now_.load() + std::chrono::seconds(1)});
  Submit('b', 1, {}, {.cancelled = [] { return true; }});
  Submit('c', 1, {}, {.deadline = now_.load() + std::chrono::seconds(3)});
  now_ = now_.load() + std::chrono::seconds(2);
  EXPECT_THAT(Resume(), ElementsAre(kDeadlineExceeded, kCancelled, kOk));
  EXPECT_EQ(log_, "c|");
}

TEST_F(SchedulerTest, AShortJobThatHasStartedRunsToItsEnd) {
  Submit('a', 3, {}, {.cancelled = [this] { return !log_.empty(); }});
  EXPECT_THAT(Resume(), ElementsAre(kOk));
  EXPECT_EQ(log_, "a|a|a|");
}

TEST_F(SchedulerTest, ALengthyJobIsUndoneAtItsNextSlice) {
  Submit('A', 9, {}, {.cancelled = [this] { return log_.size() > 4; }});
  now_ = now_.load() + std::chrono::seconds(1);
  EXPECT_THAT(Resume(), ElementsAre(kCancelled));
  EXPECT_EQ(log_, "A16|A16|undone");
}

TEST_F(SchedulerTest, TenantsTakeTurnsHoweverManyClientsTheyHave) {
  for (const char name : {'A', 'B', 'C'}) Submit(name, 1, {}, {.client = uint64_t{1} + name});
  Submit('X', 2, {}, {.identity = {.tenant = "other"}});
  Resume();
  EXPECT_EQ(log_, "A16|X16|B16|X16|C16|");
}

TEST_F(SchedulerTest, AFullQueueRefusesAtOnce) {
  for (int i = 0; i < 5; ++i) Submit('a', 1);
  EXPECT_EQ(scheduler_.Run(std::make_unique<LoggingJob>('b', 1, log_), {}, {}).code(),
            kResourceExhausted);
  Resume();
  EXPECT_EQ(log_, "aaaaa|");
}

TEST_F(SchedulerTest, ABadRequestFailsAlone) {
  Submit('a', 1);
  Submit(std::make_unique<ImmediateJob>(
      [](State&, Tenant&) { return absl::InvalidArgumentError("bad"); }));
  Submit('b', 1);
  EXPECT_THAT(Resume(), ElementsAre(kOk, kInvalidArgument, kOk));
  EXPECT_EQ(log_, "ab|");
}

TEST_F(SchedulerTest, ADeviceFailureFailsEverythingFromThenOn) {
  Submit('a', 1);
  Submit(std::make_unique<ImmediateJob>(
      [](State&, Tenant&) { return absl::InternalError("device"); }));
  Submit('b', 1);
  EXPECT_THAT(Resume(), ElementsAre(kInternal, kInternal, kInternal));
  EXPECT_EQ(scheduler_.Run(std::make_unique<LoggingJob>('c', 1, log_), {}, {}),
            scheduler_.health());
  EXPECT_EQ(log_, "a");
}

TEST_F(SchedulerTest, StoppingFinishesWhatWasAccepted) {
  Submit('a', 2);
  resume_.Notify();
  scheduler_.Stop();
  EXPECT_EQ(log_, "a|a|");
  EXPECT_EQ(scheduler_.Run(std::make_unique<LoggingJob>('b', 1, log_), {}, {}).code(),
            kUnavailable);
}

}  // namespace
}  // namespace winnow
