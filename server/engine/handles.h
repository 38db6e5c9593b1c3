#pragma once

#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "server/engine/options.h"

namespace winnow {

// Something that a client holds by handle, for as long as it keeps using it.
struct Leased {
  virtual ~Leased() = default;

  std::string handle;
  // Names the request that made it, so that a retry finds it. May be empty.
  std::string origin;
  Seconds lease{};
  Clock::time_point last_use;
};

// A handle is "<boot>-<secret>", both random: the first tells this run of the server from others.
class HandleTable {
 public:
  HandleTable();

  // Gives the object its handle.
  void Add(const std::shared_ptr<Leased>& object);
  void Remove(const std::string& handle);
  void RemoveIf(absl::FunctionRef<bool(const Leased&)> condition);

  // Null if there is none of that type.
  template <typename T>
  std::shared_ptr<T> Find(const std::string& handle) const {
    const auto found = objects_.find(handle);
    return found == objects_.end() ? nullptr : std::dynamic_pointer_cast<T>(found->second);
  }

  template <typename T>
  std::shared_ptr<T> FindByOrigin(const std::string& origin) const {
    const auto found = origins_.find(origin);
    return found == origins_.end() ? nullptr : Find<T>(found->second);
  }

  // Why Find() found nothing, without repeating the handle.
  std::string ExplainLoss(const std::string& handle) const;

  // Drops the objects whose leases ended before `time`, except those that a request still holds.
  // Returns how many.
  int64_t Expire(Clock::time_point time);

 private:
  std::string boot_;
  absl::flat_hash_map<std::string, std::shared_ptr<Leased>> objects_;
  absl::flat_hash_map<std::string, std::string> origins_;
};

}  // namespace winnow
