#pragma once

#include <span>
#include <vector>

#include "fleet.h"
#include "winnow/client.h"

namespace winnow::client {

// The items of a batch that are on one node.
struct Share {
  std::shared_ptr<Core> core;
  std::vector<int> items;
};

// What came of a batch, from what came of each share. A lost node goes before other errors.
absl::Status Combine(std::span<const Share> shares, std::span<const absl::Status> outcomes);

// Finds where a call's sequences are now, once any moves have ended, and keeps them there.
class Visit {
 public:
  // `fleet` is that of the client that was called. An element is a Sequence, or has one.
  template <typename Element>
  Visit(Fleet& fleet, std::span<const Element> elements) {
    locations_.reserve(elements.size());
    for (const Element& element : elements) {
      if constexpr (std::is_same_v<Element, Sequence>) {
        locations_.push_back({element.core_, element.tracked_});
      } else {
        locations_.push_back({element.sequence.core_, element.sequence.tracked_});
      }
    }
    Enter();
    Divide(fleet);
  }
  explicit Visit(const Sequence& sequence) : locations_{{sequence.core_, sequence.tracked_}} {
    Enter();
    shares_.push_back({locations_[0].core, {0}});
  }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit();

  // An empty batch has one too.
  const std::vector<Share>& shares() const { return shares_; }
  const Location& operator[](size_t i) const { return locations_[i]; }
  const std::string& handle(size_t i = 0) const { return locations_[i].tracked->handle(); }

  // These two wait for the sequences' asynchronous calls to land. The first is for one sequence.
  absl::StatusOr<v1::SessionResponse> Call(v1::SessionRequest& request) const;
  // Has `add` put each item in its node's request, and gives `take` the replies that are no errors.
  absl::Status CallEach(
      absl::FunctionRef<void(int, v1::SessionRequest&)> add,
      const std::function<void(const Share&, const v1::SessionResponse&)>& take = nullptr) const;

 private:
  void Enter();
  void Divide(Fleet& fleet);

  std::vector<Location> locations_;
  std::vector<Share> shares_;
};

}  // namespace winnow::client
