#include "server/engine/handles.h"

#include "absl/strings/match.h"
#include "server/engine/check.h"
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
  objects_[object->handle] = object;
  if (!object->origin.empty()) origins_[object->origin] = object->handle;
}

void HandleTable::Remove(absl::string_view handle) {
  if (const auto node = objects_.extract(handle)) origins_.erase(node.mapped()->origin);
}

int64_t HandleTable::RemoveIf(absl::FunctionRef<bool(const Leased&)> condition) {
  const int64_t before = std::ssize(objects_);
  absl::erase_if(objects_, [&](const auto& entry) {
    if (!condition(*entry.second)) return false;
    origins_.erase(entry.second->origin);
    return true;
  });
  return before - std::ssize(objects_);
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
    return time - object.last_use > object.lease && objects_.at(object.handle).use_count() == 1;
  });
}

}  // namespace winnow
