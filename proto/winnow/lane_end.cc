#include "winnow/lane_end.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "absl/strings/str_format.h"
#include "winnow/spin.h"
#include "winnow/status_macros.h"

namespace winnow::wire {
namespace {

using lane::kRingBytes;

// A long message moves in steps, so that both ends copy at the same time.
uint64_t NextStep(uint64_t position, uint64_t wanted, uint64_t available) {
  return std::min({wanted, available, kRingBytes - position % kRingBytes, kRingBytes / 4});
}

absl::Status Overrun() { return absl::DataLossError("the lane's counters were overwritten"); }

}  // namespace

absl::StatusOr<std::unique_ptr<LaneEnd>> LaneEnd::Map(Side side, int socket, int memory) {
  const off_t bytes = lseek(memory, 0, SEEK_END);
  if (std::cmp_less(bytes, lane::kRegionOffset)) return absl::DataLossError("a lane is too small");
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map a lane");
  auto& [requests, replies] = *static_cast<lane::Header*>(data);
  const std::span whole(static_cast<std::byte*>(data), bytes);
  return std::unique_ptr<LaneEnd>(side == Side::kServer
                                      ? new LaneEnd(socket, whole, requests, replies)
                                      : new LaneEnd(socket, whole, replies, requests));
}

LaneEnd::~LaneEnd() { munmap(memory_.data(), memory_.size()); }

absl::Status LaneEnd::Send(const Message& message, const Patience& patience) {
  buffer_.resize(sizeof(uint64_t));
  if (!message.AppendToString(&buffer_)) {
    return absl::ResourceExhaustedError("a message is over 2 GiB, apart from its tensors");
  }
  const uint64_t length = buffer_.size() - sizeof length;
  std::memcpy(buffer_.data(), &length, sizeof length);

  for (std::string_view left = buffer_; !left.empty();) {
    if (written_ - taken_ == kRingBytes) {
      WINNOW_RETURN_IF_ERROR(Await([&] { return out_.read.value != taken_; }, patience));
      taken_ = out_.read.value;
      if (written_ - taken_ > kRingBytes) return Overrun();
    }
    const uint64_t step = NextStep(written_, left.size(), kRingBytes - (written_ - taken_));
    left.remove_prefix(left.copy(&out_.ring[written_ % kRingBytes], step));
    Publish(out_.written, written_ += step);
  }
  return absl::OkStatus();
}

absl::Status LaneEnd::Receive(Message& message, uint64_t limit_bytes, const Patience& patience) {
  uint64_t length = 0;
  buffer_.clear();
  WINNOW_RETURN_IF_ERROR(Read(sizeof length, patience));
  std::memcpy(&length, buffer_.data(), sizeof length);
  if (length > limit_bytes) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("a message has %d bytes, and the limit is %d", length, limit_bytes));
  }
  buffer_.clear();
  WINNOW_RETURN_IF_ERROR(Read(length, patience));
  Publish(in_.read, read_);
  if (message.ParseFromString(buffer_)) return absl::OkStatus();
  return absl::DataLossError(absl::StrFormat("a message is no %s", message.GetTypeName()));
}

absl::Status LaneEnd::Read(uint64_t bytes, const Patience& patience) {
  while (bytes > 0) {
    WINNOW_RETURN_IF_ERROR(Await([&] { return readable(); }, patience));
    const uint64_t available = in_.written.value - read_;
    if (available > kRingBytes) return Overrun();
    const uint64_t step = NextStep(read_, bytes, available);
    buffer_.append(&in_.ring[read_ % kRingBytes], step);
    read_ += step;
    bytes -= step;
    if (bytes > 0) Publish(in_.read, read_);
  }
  return absl::OkStatus();
}

absl::Status LaneEnd::Drain(const Patience& patience) {
  return Await([&] { return out_.read.value == written_; }, patience);
}

// A waker moves its counter and then looks at the flag. A sleeper sets the flag and then looks at
// the counter. So one of them sees the other.
void LaneEnd::Publish(lane::Word& counter, uint64_t value) {
  counter.value = value;
  if (in_.writer_asleep.value != 0 && in_.writer_asleep.value.exchange(0) != 0) {
    send(socket_, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

absl::Status LaneEnd::Await(absl::FunctionRef<bool()> ready, const Patience& patience) {
  if (ready() || SpinUntil(ready)) return absl::OkStatus();
  while (true) {
    out_.writer_asleep.value = 1;
    pollfd waiting = {.fd = socket_, .events = POLLIN};
    if (!ready()) poll(&waiting, 1, patience ? kPatienceEvery.count() : -1);
    std::array<char, 64> bells{};
    if (waiting.revents != 0) recv(socket_, bells.data(), bells.size(), MSG_DONTWAIT);
    out_.writer_asleep.value = 0;
    // What was sent before closing still counts.
    const bool over = !ready() && Poll(POLLRDHUP);
    if (ready()) return absl::OkStatus();
    if (over) return absl::UnavailableError("the lane was closed");
    if (patience) WINNOW_RETURN_IF_ERROR(patience());
  }
}

bool LaneEnd::Poll(int16_t events) const {
  pollfd waiting = {.fd = socket_, .events = events};
  return poll(&waiting, 1, 0) > 0;
}

}  // namespace winnow::wire
