#pragma once

#include <atomic>
#include <list>
#include <stop_token>
#include <thread>

namespace winnow {

// A thread for each session. When this goes, they are asked to stop, and joined.
class Threads {
 public:
  ~Threads() {
    for (Entry& entry : entries_) entry.thread.request_stop();
  }

  // `work` takes a stop token. False if the system has no room for another thread.
  template <typename Work>
  bool Start(Work work) try {
    Reap();
    Entry& entry = entries_.emplace_back();
    entry.thread =
        std::jthread([&entry, work = std::move(work)](const std::stop_token& stop) mutable {
          {
            Work own = std::move(work);  // What it holds goes now, not when it is reaped.
            own(stop);
          }
          entry.over = true;
        });
    return true;
  } catch (const std::system_error&) {
    entries_.pop_back();
    return false;
  }

  // Returns how many still run.
  size_t Reap() {
    entries_.remove_if([](const Entry& entry) { return entry.over.load(); });
    return entries_.size();
  }

 private:
  struct Entry {
    std::atomic<bool> over = false;
    std::jthread thread;
  };

  std::list<Entry> entries_;
};

}  // namespace winnow
