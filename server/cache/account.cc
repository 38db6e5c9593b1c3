#include "server/cache/account.h"

#include "absl/strings/str_format.h"

namespace winnow {

Page::Page(const Page& other) : account_(other.account_), address_(other.address_) {
  if (*this) ++account_->arena_.references(address_);
}

Page::~Page() {
  if (!*this || --account_->arena_.references(address_) > 0) return;
  account_->used_bytes_ -= account_->arena_.Free(address_);
  --account_->pages_in_use_;
}

int Page::number() const { return account_->arena_.NumberOf(address_); }

bool Page::shared() const { return account_->arena_.references(address_) > 1; }

absl::StatusOr<Page> Account::Allocate(int64_t bytes, bool many) {
  bytes = RoundUp(bytes, arena_.alignment());
  Address address = bytes <= limit_bytes_ - used_bytes_ ? arena_.Allocate(bytes, many) : nullptr;
  if (address == nullptr) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the pool has no room for %d more bytes in one piece, among %s", bytes, DescribeRoom()));
  }
  used_bytes_ += bytes;
  ++pages_in_use_;
  return Page(this, address);
}

std::string Account::DescribeRoom() const {
  const bool own = free_bytes() < arena_.free_bytes();
  return absl::StrFormat("the %d bytes that are free of %d (--%s%s)", free_bytes(),
                         own ? limit_bytes_ : arena_.total_bytes(), own ? "max_tenant_" : "",
                         flag_);
}

}  // namespace winnow
