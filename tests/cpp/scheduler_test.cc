#include "server/engine/scheduler.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <thread>

#include "absl/synchronization/notification.h"

namespace winnow {
namespace {

using testing::ElementsAre;

// Adds one entry to each of several launches, and logs its name when it does.
class LoggingJob final : public Job {
 public:
  LoggingJob(char name, int launches, std::string& log)
      : name_(name), launches_(launches), log_(log) {}

  absl::Status Start(State& /*state*/, const Launch& /*launch*/) override {
    return absl::OkStatus();
  }
  bool Stage(Launch& launch) override {
    launch.copies.push_back({launch.Scratch(8), launch.Scratch(8), 8});
    log_ += name_;
    return --launches_ == 0;
  }

 private:
  char name_;
  int launches_;
  std::string& log_;
};

class SchedulerTest : public testing::Test, public Observer {
 protected:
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
    Submit(std::make_unique<ImmediateJob>([this](State&) {
      resume_.WaitForNotification();
      return absl::OkStatus();
    }));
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
  std::unique_ptr<Backend> backend_ = CreateCpuBackend();
  State state_{
      {.memory_bytes = 0, .max_queue = 6, .now = [this] { return now_.load(); }, .observer = this},
      *backend_,
      nullptr};
  Scheduler scheduler_{state_, *Launch::Create(*backend_, 1 << 20)};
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
  Submit('d', 1, {"z"});
  Resume();
  EXPECT_EQ(log_, "ad|a|a|b|c|");
}

TEST_F(SchedulerTest, ExpiredAndCancelledJobsNeverStart) {
  Submit('a', 1, {}, {.deadline = now_.load() + std::chrono::seconds(1)});
  Submit('b', 1, {}, {.cancelled = [] { return true; }});
  Submit('c', 1, {}, {.deadline = now_.load() + std::chrono::seconds(3)});
  now_ = now_.load() + std::chrono::seconds(2);
  EXPECT_THAT(Resume(), ElementsAre(kDeadlineExceeded, kCancelled, kOk));
  EXPECT_EQ(log_, "c|");
}

TEST_F(SchedulerTest, AJobThatHasStartedRunsToItsEnd) {
  Submit('a', 3, {}, {.cancelled = [this] { return !log_.empty(); }});
  EXPECT_THAT(Resume(), ElementsAre(kOk));
  EXPECT_EQ(log_, "a|a|a|");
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
  Submit(std::make_unique<ImmediateJob>([](State&) { return absl::InvalidArgumentError("bad"); }));
  Submit('b', 1);
  EXPECT_THAT(Resume(), ElementsAre(kOk, kInvalidArgument, kOk));
  EXPECT_EQ(log_, "ab|");
}

TEST_F(SchedulerTest, ADeviceFailureFailsEverythingFromThenOn) {
  Submit('a', 1);
  Submit(std::make_unique<ImmediateJob>([](State&) { return absl::InternalError("device"); }));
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
