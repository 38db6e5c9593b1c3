#include "server/engine/tenants/quota.h"

#include "server/engine/requests/check.h"

namespace winnow {
namespace {

constexpr int kTimesWhatIsFree = 3;

}  // namespace

absl::StatusOr<Quota::Hold> Quota::Take(const Identity& identity, int64_t amount) {
  Hold hold(*this, identity);
  WINNOW_RETURN_IF_ERROR(hold.Add(amount));
  return hold;
}

int64_t Quota::used() {
  absl::MutexLock lock(&mutex_);
  return used_;
}

absl::Status Quota::Hold::Add(int64_t amount) {
  if (amount <= 0) return absl::OkStatus();
  const auto& [things, flag, limit, lone_holder_may_exceed] = quota_->terms_;
  absl::MutexLock lock(&quota_->mutex_);
  const int64_t used = quota_->used_ + amount;
  if (!lone_holder_may_exceed || quota_->used_ > amount_) {
    WINNOW_RETURN_IF_ERROR(CheckLimit(things, used, limit, flag));
    const auto known = quota_->by_tenant_.find(identity_.tenant);
    const int64_t own = amount + (known == quota_->by_tenant_.end() ? 0 : known->second);
    // A tenant's first place may be the last one.
    if (!identity_.sole_tenant && own > std::max<int64_t>(1, kTimesWhatIsFree * (limit - used))) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "that would give the tenant %d %s, and its share is %d times the %d that would be left "
          "of %d (--%s)",
          own, things, kTimesWhatIsFree, limit - used, limit, flag));
    }
  }
  quota_->used_ = used;
  quota_->by_tenant_[identity_.tenant] += amount;
  amount_ += amount;
  return absl::OkStatus();
}

Quota::Hold::~Hold() {
  if (amount_ == 0) return;
  absl::MutexLock lock(&quota_->mutex_);
  quota_->used_ -= amount_;
  const auto own = quota_->by_tenant_.find(identity_.tenant);
  own->second -= amount_;
  if (own->second == 0) quota_->by_tenant_.erase(own);
}

}  // namespace winnow
