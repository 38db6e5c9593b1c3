#pragma once

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace winnow {

// Bounds the host memory of all the requests that are arriving, waiting or running. Thread-safe.
class Quota {
 public:
  // One request's part, which returns when this goes.
  class Hold {
   public:
    explicit Hold(Quota& quota) : quota_(quota) {}
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold() { quota_.used_ -= bytes_; }

    int64_t bytes() const { return bytes_; }

    // A request that is alone may take any amount.
    absl::Status GrowTo(int64_t bytes) {
      if (bytes <= bytes_) return absl::OkStatus();
      int64_t used = quota_.used_;
      do {
        if (const int64_t others = used - bytes_; others > 0 && others + bytes > quota_.limit_) {
          return absl::ResourceExhaustedError(absl::StrFormat(
              "the request takes %d bytes, and the queue holds %d of at most %d (--max_queue_size)",
              bytes, others, quota_.limit_));
        }
      } while (!quota_.used_.compare_exchange_weak(used, used - bytes_ + bytes));
      bytes_ = bytes;
      return absl::OkStatus();
    }

   private:
    Quota& quota_;
    int64_t bytes_ = 0;
  };

  explicit Quota(int64_t limit_bytes) : limit_(limit_bytes) {}

 private:
  const int64_t limit_;
  std::atomic<int64_t> used_ = 0;
};

}  // namespace winnow
