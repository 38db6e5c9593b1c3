#pragma once

#include <poll.h>

#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "winnow/lane.h"
#include "winnow/unix_socket.h"
#include "winnow/wire.h"

namespace winnow::wire {

// The client's or the server's end of a lane, for one thread at a time. It trusts nothing that it
// finds in shared memory: its own counters are kept here, and messages are parsed from a copy.
//
// Calls fail with UNAVAILABLE once the other end has closed. After any error the lane is of no more
// use, but to send the reason.
class LaneEnd {
 public:
  enum class Side : uint8_t { kClient, kServer };

  static absl::StatusOr<std::unique_ptr<LaneEnd>> Map(Side side, int socket, int memory);
  ~LaneEnd();

  // `patience` may be null.
  absl::Status Send(const Message& message, const Patience& patience);
  absl::Status Receive(Message& message, uint64_t limit_bytes, const Patience& patience);
  // Waits until the other end has taken all that was sent.
  absl::Status Drain(const Patience& patience);

  // Whether Receive() has something to start on.
  bool readable() const { return in_.written.value != read_; }
  // Whether the other end has closed its socket.
  bool abandoned() const { return Poll(POLLHUP); }
  std::span<std::byte> region() const { return memory_.subspan(lane::kRegionOffset); }

 private:
  LaneEnd(int socket, std::span<std::byte> memory, lane::Pipe& in, lane::Pipe& out)
      : socket_(socket), memory_(memory), in_(in), out_(out) {}

  bool Poll(int16_t events) const;
  // Adds this many bytes to `buffer_`.
  absl::Status Read(uint64_t bytes, const Patience& patience);
  void Publish(lane::Word& counter, uint64_t value);
  absl::Status Await(absl::FunctionRef<bool()> ready, const Patience& patience);

  int socket_;
  std::span<std::byte> memory_;
  lane::Pipe& in_;
  lane::Pipe& out_;
  uint64_t read_ = 0;
  uint64_t written_ = 0;
  uint64_t taken_ = 0;  // Of what was written, when last looked at.
  std::string buffer_;
};

}  // namespace winnow::wire
