#pragma once

#include <span>
#include <vector>

#include "nodes/fleet.h"
#include "sequences/remote_sequence.h"
#include "winnow/client.h"

namespace winnow::client {

// The items of a batch that are on one node.
struct Share {
  std::shared_ptr<Server> server;
  std::vector<int> items;
};

// What came of a batch, from what came of each share. A lost node goes before other errors.
absl::Status Combine(std::span<const Share> shares, std::span<const absl::Status> outcomes);

// The sequences of one call, by node. None of them moves while this lives.
class Batch {
 public:
  // Waits for any moves to end. `fleet` is that of the client that was called. An element is a
  // Sequence, or has one.
  template <typename Element>
  static absl::StatusOr<Batch> Of(Fleet& fleet, std::span<const Element> elements) {
    std::vector<RemoteSequence::Pointer> sequences;
    sequences.reserve(elements.size());
    for (const Element& element : elements) sequences.push_back(RemoteOf(element));
    return Enter(&fleet, std::move(sequences));
  }
  static absl::StatusOr<Batch> Of(const Sequence& sequence) {
    return Enter(nullptr, {sequence.remote_});
  }
  static const RemoteSequence::Pointer& RemoteOf(const Sequence& sequence) {
    return sequence.remote_;
  }
  static const RemoteSequence::Pointer& RemoteOf(const auto& element) {
    return element.sequence.remote_;
  }

  Batch(Batch&&) = default;
  ~Batch();

  // An empty batch has one too.
  const std::vector<Share>& shares() const { return shares_; }
  const RemoteSequence::Pointer& operator[](size_t i) const { return sequences_[i]; }

  // Waits for the submitted calls, and fails if one was a write whose error nobody has heard of.
  absl::Status CheckSubmittedWrites() const;

  // These two first wait for the submitted calls. This one is for a single sequence.
  absl::StatusOr<v1::SessionResponse> Call(v1::SessionRequest& request) const;
  // Has `add` put each item in its node's request, and gives `take` the replies that are no errors.
  absl::Status CallEach(
      absl::FunctionRef<void(int, v1::SessionRequest&)> add,
      const std::function<void(const Share&, const v1::SessionResponse&)>& take = nullptr) const;

 private:
  Batch() = default;

  static absl::StatusOr<Batch> Enter(Fleet* fleet, std::vector<RemoteSequence::Pointer> sequences);
  absl::Status AwaitSubmitted() const;

  std::vector<RemoteSequence::Pointer> sequences_;
  std::vector<Share> shares_;
};

}  // namespace winnow::client
