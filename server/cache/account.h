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

struct PageKind {
  Account* account;
  int64_t bytes;

  auto operator<=>(const PageKind&) const = default;
};

// A counted reference to a page, or to none. The page is freed with its last reference.
class Page {
 public:
  Page() = default;
  Page(const Page& other) : held_(other.held_) {
    if (*this) ++held_->references;
  }
  Page(Page&& other) noexcept : held_(std::exchange(other.held_, nullptr)) {}
  Page& operator=(Page other) noexcept {
    std::swap(held_, other.held_);
    return *this;
  }
  ~Page();

  explicit operator bool() const { return held_ != nullptr; }
  Address address() const { return *this ? held_->address : nullptr; }
  // A shared page must be copied before it is written.
  bool shared() const { return *this && held_->references > 1; }
  // These two need a page.
  PageKind kind() const { return held_->kind; }
  int number() const;  // In its arena.

 private:
  friend class Account;

  // Unlike a shared_ptr's, a reference to this is one word, and a fork copies thousands.
  struct Held {
    PageKind kind;
    Address address;
    int64_t references = 1;
  };

  explicit Page(Held* held) : held_(held) {}

  Held* held_ = nullptr;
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

  // RESOURCE_EXHAUSTED if there is no room.
  absl::StatusOr<Page> Allocate(int64_t bytes);
  // What a page of this size takes.
  int64_t Rounded(int64_t bytes) const { return RoundUp(bytes, arena_.alignment()); }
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
