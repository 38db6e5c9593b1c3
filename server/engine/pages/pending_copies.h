#pragma once

#include <deque>
#include <span>
#include <string>

#include "server/engine/scheduling/launch.h"

namespace winnow {

// Changes to the device's memory that are yet to be staged. None may overlap another, and all sizes
// are multiples of 4.
class PendingCopies {
 public:
  void Copy(const std::byte* from, Address to, int64_t bytes) {
    left_.push_back({{from, to, bytes}});
  }
  void Zero(Address to, int64_t bytes) { Copy(nullptr, to, bytes); }
  // From the host.
  template <typename T>
  void Upload(std::span<const T> values, void* to) {
    const auto* bytes = reinterpret_cast<const char*>(values.data());
    left_.push_back({{nullptr, static_cast<Address>(to), std::ssize(std::as_bytes(values))},
                     std::string(bytes, values.size_bytes())});
  }

  // As Job::Stage.
  bool Stage(Launch& launch);
  bool empty() const { return left_.empty(); }

 private:
  struct Pending {
    winnow::Copy whole;
    std::string upload;
    int64_t staged = 0;
  };

  std::deque<Pending> left_;
};

}  // namespace winnow
