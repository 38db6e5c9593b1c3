#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/options.h"

namespace winnow {

// Something that a client holds by handle, for as long as it keeps using it.
struct Leased {
  virtual ~Leased() = default;

  std::string handle;
  // Names the request that made it, so that a retry finds it. May be empty.
  std::string origin;
  Seconds lease{};
  std::atomic<Clock::time_point> last_use;
  Quota::Hold overhead;  // The host memory that it takes.
};

absl::Status CheckKey(absl::string_view idempotency_key);

// What a request's optional lease_seconds stands for.
absl::StatusOr<Seconds> ChooseLease(std::optional<double> seconds, const EngineOptions& options);

// A handle is "<boot>-<secret>", both random: the first tells this run of the server from others.
//
// One thread at a time may use a table, and any other may call Renew() meanwhile.
class HandleTable {
 public:
  static std::string NewBoot();
  explicit HandleTable(const std::string& boot) : boot_(boot + "-") {}

  // The object that an earlier try of the request with this key made as its `index`-th, or else
  // the one that `make()` returns, which gets a handle.
  template <typename T>
  std::shared_ptr<T> AddOnce(absl::string_view key, int index, Clock::time_point now,
                             const auto& make) {
    std::shared_ptr<T> object = FindMade<T>(key, index);
    if (object == nullptr) Add(object = make(), Origin(key, index));
    object->last_use = now;
    return object;
  }
  // Only the first of those, or null.
  template <typename T>
  std::shared_ptr<T> FindMade(absl::string_view key, int index) const {
    const auto known = origins_.find(Origin(key, index));
    return known == origins_.end() ? nullptr : Find<T>(known->second);
  }
  // Whether there was such a try, and the first thing that it made still lives.
  bool IsRetry(absl::string_view key) const { return origins_.contains(Origin(key, 0)); }
  void Remove(absl::string_view handle);
  // Returns how many.
  int64_t RemoveIf(absl::FunctionRef<bool(const Leased&)> condition);
  void ForEach(absl::FunctionRef<void(const Leased&)> visit) const;

  // Null if there is none of that type.
  template <typename T>
  std::shared_ptr<T> Find(absl::string_view handle) const {
    const auto found = objects_.find(handle);
    return found == objects_.end() ? nullptr : std::dynamic_pointer_cast<T>(found->second);
  }

  // False if there is no such object.
  bool Renew(absl::string_view handle, Clock::time_point now);

  // Why Find() found nothing, without repeating the handle.
  std::string ExplainLoss(absl::string_view handle) const;

  // Drops the objects whose leases ended before `time`, except those that a request still holds.
  // Returns how many.
  int64_t Expire(Clock::time_point time);

 private:
  static std::string Origin(absl::string_view key, int index) {
    return key.empty() ? "" : absl::StrCat(index, ":", key);
  }
  void Add(const std::shared_ptr<Leased>& object, const std::string& origin);

  std::string boot_;
  absl::Mutex changing_;  // Held to change `objects_`, and by Renew() to read it.
  absl::flat_hash_map<std::string, std::shared_ptr<Leased>> objects_;
  absl::flat_hash_map<std::string, std::string> origins_;
};

}  // namespace winnow
