// Pages, and whom they are charged to.
#pragma once

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "server/cache/arena.h"

namespace winnow {

class Account;

// A counted reference to a page, or to none. The page is freed with its last reference.
class Page {
 public:
  Page() = default;
  Page(const Page& other);
  Page(Page&& other) noexcept
      : account_(other.account_), address_(std::exchange(other.address_, nullptr)) {}
  Page& operator=(Page other) noexcept {
    std::swap(account_, other.account_);
    std::swap(address_, other.address_);
    return *this;
  }
  ~Page();

  explicit operator bool() const { return address_ != nullptr; }
  Address address() const { return address_; }
  int number() const;  // In its arena.
  // A shared page must be copied before it is written.
  bool shared() const;

 private:
  friend class Account;
  Page(Account* account, Address address) : account_(account), address_(address) {}

  Account* account_ = nullptr;
  Address address_ = nullptr;
};

// One tenant's share of an arena. It must outlive its pages. Not thread-safe.
class Account {
 public:
  // `flag` names the arena in errors. A limit of 0 is none.
  Account(Arena& arena, const char* flag, int64_t limit_bytes = 0)
      : arena_(arena),
        flag_(flag),
        limit_bytes_(limit_bytes > 0 ? limit_bytes : std::numeric_limits<int64_t>::max()) {}
  Account(const Account&) = delete;
  Account& operator=(const Account&) = delete;

  // RESOURCE_EXHAUSTED if there is no room. `many` is as for the arena.
  absl::StatusOr<Page> Allocate(int64_t bytes, bool many = false);
  const Arena& arena() const { return arena_; }

  int64_t total_bytes() const { return std::min(limit_bytes_, arena_.total_bytes()); }
  int64_t free_bytes() const { return std::min(limit_bytes_ - used_bytes_, arena_.free_bytes()); }
  int64_t pages_in_use() const { return pages_in_use_; }
  // Such as "the 5 bytes that are free of 8 (--memory)", for whichever limit is nearer.
  std::string DescribeRoom() const;

 private:
  friend class Page;

  Arena& arena_;
  const char* flag_;
  int64_t limit_bytes_;
  int64_t used_bytes_ = 0;
  int64_t pages_in_use_ = 0;
};

// A tenant's accounts in both tiers.
struct Memory {
  Account device;
  Account host;
};

}  // namespace winnow
