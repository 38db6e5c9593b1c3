#include "server/engine/tenants/handles.h"

#include "absl/strings/match.h"
#include "server/engine/requests/check.h"
#include "winnow/random.h"

namespace winnow {
namespace {

constexpr size_t kBootDigits = 16;
constexpr size_t kSecretDigits = 32;
constexpr int kMaxKeyBytes = 64;

}  // namespace

absl::Status CheckKey(absl::string_view idempotency_key) {
  return CheckRange("the length of idempotency_key", std::ssize(idempotency_key), 0, kMaxKeyBytes);
}

absl::StatusOr<Seconds> ChooseLease(std::optional<double> seconds, const EngineOptions& options) {
  if (!seconds) return options.lease;
  if (*seconds > 0 && *seconds <= options.max_lease.count()) return Seconds(*seconds);
  return Invalid("lease is %g seconds, and must be above 0 and at most %g (--max_lease)", *seconds,
                 options.max_lease.count());
}

std::string HandleTable::NewBoot() { return RandomHex(kBootDigits); }

void HandleTable::Add(const std::shared_ptr<Leased>& object, const std::string& origin) {
  object->origin = origin;
  object->handle = boot_ + RandomHex(kSecretDigits);
  if (!object->origin.empty()) origins_[object->origin] = object->handle;
  absl::MutexLock lock(&changing_);
  objects_[object->handle] = object;
}

// In these two, the objects outlive the lock, since freeing their pages takes a while.
void HandleTable::Remove(absl::string_view handle) {
  const std::shared_ptr<Leased> object = Find<Leased>(handle);
  if (object == nullptr) return;
  origins_.erase(object->origin);
  absl::MutexLock lock(&changing_);
  objects_.erase(handle);
}

int64_t HandleTable::RemoveIf(absl::FunctionRef<bool(const Leased&)> condition) {
  std::vector<std::shared_ptr<Leased>> removed;
  absl::MutexLock lock(&changing_);
  absl::erase_if(objects_, [&](const auto& entry) {
    if (!condition(*entry.second)) return false;
    origins_.erase(entry.second->origin);
    removed.push_back(entry.second);
    return true;
  });
  return std::ssize(removed);
}

bool HandleTable::Renew(absl::string_view handle, Clock::time_point now) {
  absl::MutexLock lock(&changing_);
  const auto found = objects_.find(handle);
  if (found != objects_.end()) found->second->last_use = now;
  return found != objects_.end();
}

void HandleTable::ForEach(absl::FunctionRef<void(const Leased&)> visit) const {
  for (const auto& [handle, object] : objects_) visit(*object);
}

std::string HandleTable::ExplainLoss(absl::string_view handle) const {
  if (handle.size() != boot_.size() + kSecretDigits || handle[kBootDigits] != '-') {
    return "its handle is unknown, and not of the form that Winnow issues";
  }
  return absl::StartsWith(handle, boot_)
             ? "it was released, or its lease ended"
             : "its handle is from another server, or from before this one restarted";
}

int64_t HandleTable::Expire(Clock::time_point time) {
  return RemoveIf([&](const Leased& object) {
    return time - object.last_use.load() > object.lease &&
           objects_.at(object.handle).use_count() == 1;
  });
}

}  // namespace winnow
