// What all tenants draw on: places in the queue, sessions, host memory.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace winnow {

// Who is calling. Without authentication, that is everyone.
struct Identity {
  std::string tenant = "default";
  bool admin = true;
  bool sole_tenant = true;

  bool operator==(const Identity&) const = default;
};

// A limit, of which each tenant gets a fair share: at most three times what it leaves free. So a
// greedy one gets three quarters, two get three sevenths each, and a newcomer finds room. This is
// Choudhury and Hahne's dynamic threshold (1998). A server's sole tenant gets all. Thread-safe.
class Quota {
 public:
  // One holder's part, which returns when this goes.
  class Hold {
   public:
    Hold() = default;
    Hold(Quota& quota, Identity identity) : quota_(&quota), identity_(std::move(identity)) {}
    Hold(Hold&& other) noexcept
        : quota_(other.quota_),
          identity_(std::move(other.identity_)),
          amount_(std::exchange(other.amount_, 0)) {}
    Hold& operator=(Hold other) noexcept {
      std::swap(quota_, other.quota_);
      std::swap(identity_, other.identity_);
      std::swap(amount_, other.amount_);
      return *this;
    }
    ~Hold();

    int64_t amount() const { return amount_; }
    // RESOURCE_EXHAUSTED if that much more does not fit.
    absl::Status Add(int64_t amount);

   private:
    Quota* quota_ = nullptr;
    Identity identity_;
    int64_t amount_ = 0;
  };

  struct Terms {
    const char* things;  // These two are for errors.
    const char* flag;
    int64_t limit;
    bool lone_holder_may_exceed = false;
  };

  explicit Quota(Terms terms) : terms_(terms) {}

  absl::StatusOr<Hold> Take(const Identity& identity, int64_t amount = 1);
  int64_t limit() const { return terms_.limit; }
  int64_t used();

 private:
  const Terms terms_;
  absl::Mutex mutex_;
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<std::string, int64_t> by_tenant_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow
