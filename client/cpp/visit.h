#pragma once

#include <span>
#include <vector>

#include "tracker.h"
#include "winnow/client.h"

namespace winnow::client {

// Finds where a call's sequences are now, once any moves have ended, and keeps them there.
class Visit {
 public:
  // `core` is the client that was called. An element is a Sequence, or has one.
  template <typename Element>
  Visit(std::shared_ptr<Core> core, std::span<const Element> elements) : core_(std::move(core)) {
    locations_.reserve(elements.size());
    for (const Element& element : elements) {
      if constexpr (std::is_same_v<Element, Sequence>) {
        locations_.push_back({element.core_, element.tracked_});
      } else {
        locations_.push_back({element.sequence.core_, element.sequence.tracked_});
      }
    }
    Enter();
  }
  explicit Visit(const Sequence& sequence) : Visit(sequence.core_, std::span(&sequence, 1)) {}
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit();

  // An error if moves have left them on different servers.
  const absl::Status& status() const { return status_; }
  const std::shared_ptr<Core>& core() const { return core_; }
  const Location& operator[](size_t i) const { return locations_[i]; }
  const std::string& handle(size_t i = 0) const { return locations_[i].tracked->handle(); }

  // Once the sequences' asynchronous calls have landed.
  absl::StatusOr<v1::SessionResponse> Call(v1::SessionRequest& request) const;

 private:
  void Enter();

  std::shared_ptr<Core> core_;
  std::vector<Location> locations_;
  absl::Status status_;
};

}  // namespace winnow::client
