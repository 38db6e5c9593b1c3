// The layout of a lane: a session that runs through shared memory.
//
// 1. The client gets a ticket from LaneService, and sends it on the Unix socket named with it.
// 2. The server answers with one message. That carries a memfd, or else is the text of a refusal.
// 3. The memfd holds a Header, and from kRegionOffset to its end the region. The client divides the
//    region as it likes, and refers to it by the protocol's `offset` fields.
// 4. The session's messages go through the pipes, each after its length as a uint64_t.
// 5. A side that has moved a counter sends a byte on the socket if the other is asleep. A side that
//    is done closes the socket.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace winnow::lane {

inline constexpr size_t kTicketBytes = 32;
inline constexpr size_t kRingBytes = 256 << 10;

// A word that shares no pair of cache lines with another.
struct alignas(128) Word {
  std::atomic<uint64_t> value;
};
static_assert(std::atomic<uint64_t>::is_always_lock_free);

struct Pipe {
  Word written;  // Bytes, since the lane opened.
  Word read;
  Word writer_asleep;  // For whatever reason. Whoever wakes it clears this.
  std::array<char, kRingBytes> ring;
};

struct Header {
  Pipe requests;
  Pipe replies;
};

inline constexpr size_t kRegionOffset = 576 << 10;
static_assert(sizeof(Header) <= kRegionOffset);

}  // namespace winnow::lane
