#include "server/cache/account.h"

#include "absl/strings/str_format.h"

namespace winnow {

Page::~Page() {
  if (!*this || --held_->references > 0) return;
  Account& account = *held_->kind.account;
  const int64_t bytes = account.Rounded(held_->kind.bytes);
  account.arena_.Free(held_->address, bytes);
  account.used_bytes_ -= bytes;
  --account.pages_in_use_;
  delete held_;
}

int Page::number() const { return held_->kind.account->arena_.NumberOf(held_->address); }

absl::StatusOr<Page> Account::Allocate(int64_t bytes) {
  const int64_t taken = Rounded(bytes);
  Address address = taken <= limit_bytes_ - used_bytes_ ? arena_.Allocate(taken) : nullptr;
  if (address == nullptr) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the pool has no room for %d more bytes in one piece, among %s", taken, DescribeRoom()));
  }
  used_bytes_ += taken;
  ++pages_in_use_;
  return Page(new Page::Held{{this, bytes}, address});
}

std::string Account::DescribeRoom() const {
  const bool own = free_bytes() < arena_.free_bytes();
  return absl::StrFormat("the %d bytes that are free of %d (--%s%s)", free_bytes(),
                         own ? limit_bytes_ : arena_.total_bytes(), own ? "max_tenant_" : "",
                         flag_);
}

}  // namespace winnow
