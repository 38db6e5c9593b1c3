#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "absl/container/flat_hash_set.h"
#include "server/engine/engine.h"

namespace winnow {

// The places for one kind of session. When a newcomer finds none, the session that has waited
// longest for its client makes room. Winnow's clients then open another by themselves. Thread-safe.
class SessionTable {
 public:
  // A session that has waited less than this keeps its place.
  static constexpr std::chrono::seconds kLeastIdle{2};
  // The host memory of a thread that serves a client, with its messages.
  static constexpr int64_t kThreadBytes = 4 << 20;

  class Place {
   public:
    Place(const Place&) = delete;
    Place& operator=(const Place&) = delete;
    ~Place();

    // `end` makes the session's reads and writes fail. Any thread may call it while this lives.
    void Occupy(std::function<void()> end);
    // Runs a read or a write, during which the session counts as idle.
    bool AwaitClient(absl::FunctionRef<bool()> transfer);

   private:
    friend class SessionTable;
    static constexpr Clock::time_point kBusy = Clock::time_point::max();

    explicit Place(SessionTable& table) : table_(table) {}

    SessionTable& table_;
    Quota::Hold count_;
    Quota::Hold memory_;
    std::function<void()> end_;
    std::atomic<Clock::time_point> idle_since_ = kBusy;
  };

  // `report` is the observer's method that hears how many places are occupied.
  SessionTable(Engine& engine, Quota::Terms terms, int64_t bytes_each,
               void (Observer::*report)(int))
      : engine_(engine), places_(terms), bytes_each_(bytes_each), report_(report) {}

  absl::StatusOr<std::unique_ptr<Place>> Take(const Identity& identity) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  absl::StatusOr<std::unique_ptr<Place>> TakeFree(const Identity& identity);
  // False if none is idle.
  bool EndIdlest() ABSL_LOCKS_EXCLUDED(mutex_);
  void Report() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Engine& engine_;
  Quota places_;
  const int64_t bytes_each_;
  void (Observer::* const report_)(int);

  absl::Mutex mutex_;
  absl::flat_hash_set<Place*> occupied_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow
