#include "kernels/paged/remote/relay.h"

#include <atomic>
#include <bit>
#include <cstdio>
#include <mutex>

#include "winnow/spin.h"
#include "winnow/status_macros.h"

namespace winnow::paged::remote {
namespace {

constexpr int64_t kLeastSpareBytes = 1 << 20;
// A graph's replay tells the host nothing, so an idle relay polls, at a thousandth of the time that
// it has been idle.
constexpr std::chrono::microseconds kShortestNap(20);
constexpr std::chrono::microseconds kLongestNap(2000);

void WarnOfSharedGpu() {
  static std::once_flag once;
  std::call_once(once, [] {
    std::fputs(
        "Winnow: the server is on this process's own GPU, where the two take turns, and each call "
        "waits for its turn. The library is faster there: use paged.allocate in place of "
        "client.allocate_pages.\n",
        stderr);
  });
}

}  // namespace

absl::StatusOr<std::unique_ptr<Relay>> StreamRelay::Create(std::unique_ptr<RelayDevice> device,
                                                           std::unique_ptr<PageSession> session,
                                                           const std::string& server_uuid) {
  if (device->uuid() == server_uuid) WarnOfSharedGpu();
  RelayDevice::Memory lane;
  if (!session->lane().empty()) {
    WINNOW_ASSIGN_OR_RETURN(lane, device->Pin(session->lane()));
  }
  WINNOW_ASSIGN_OR_RETURN(const RelayDevice::Memory memory,
                          device->AllocatePinned(sizeof(Mailbox)));
  // A graph may outlive the relay, so its mailbox is never freed.
  static absl::Mutex mutex(absl::kConstInit);
  static auto* const kMailboxes = new std::vector<RelayDevice::Memory>;
  absl::MutexLock lock(&mutex);
  kMailboxes->push_back(memory);
  Mailbox& mailbox = *new (memory.get()) Mailbox{.lane_is_open = lane != nullptr};
  return std::unique_ptr<Relay>(
      new StreamRelay(std::move(device), std::move(session), std::move(lane), mailbox));
}

StreamRelay::StreamRelay(std::unique_ptr<RelayDevice> device, std::unique_ptr<PageSession> session,
                         RelayDevice::Memory lane, Mailbox& mailbox)
    : device_(std::move(device)),
      session_(std::move(session)),
      lane_(std::move(lane)),
      mailbox_(mailbox),
      thread_([this](const std::stop_token& stop) {
        while (AwaitPost(stop)) Answer();
      }) {}

StreamRelay::~StreamRelay() {
  device_->Synchronize().IgnoreError();
  thread_ = {};
  mailbox_.failed = true;
  std::atomic_ref(mailbox_.wake.closed).store(1);
}

absl::Status StreamRelay::Enqueue(const Shipment& shipment, std::shared_ptr<void> lease,
                                  void* stream) {
  absl::MutexLock one_at_a_time(&enqueuing_);
  const int64_t bytes = shipment.call.parcel_bytes;
  if (bytes > spare_bytes_ || spares_.empty()) {
    const auto rounded =
        static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(bytes, kLeastSpareBytes)));
    WINNOW_ASSIGN_OR_RETURN(RelayDevice::Memory spare, device_->AllocatePinned(rounded));
    spares_.push_back(std::move(spare));
    spare_bytes_ = rounded;
  }
  const uint64_t ticket = device_->IsCapturing(stream) ? 0 : ++tickets_;
  if (ticket > 0) {
    absl::MutexLock lock(&mutex_);
    unanswered_.push_back({ticket, std::move(lease)});
  }
  Address lane = bytes <= std::ssize(session_->lane()) ? lane_.get() : nullptr;
  return device_->Enqueue({shipment, &mailbox_, lane, spares_.back().get(), ticket}, stream);
}

bool StreamRelay::AwaitPost(const std::stop_token& stop) const {
  const auto posted = [this] { return std::atomic_ref(mailbox_.posted).load() != 0; };
  if (SpinUntil(posted)) return true;
  const auto since = std::chrono::steady_clock::now();
  while (!posted()) {
    if (stop.stop_requested()) return false;
    const std::chrono::nanoseconds nap = (std::chrono::steady_clock::now() - since) / 1000;
    std::this_thread::sleep_for(
        std::clamp<std::chrono::nanoseconds>(nap, kShortestNap, kLongestNap));
  }
  return true;
}

void StreamRelay::Answer() {
  std::atomic_ref(mailbox_.posted).store(0);
  absl::Status status = [this] {
    absl::MutexLock lock(&mutex_);
    return failure_;
  }();
  // After a failure the tensors come from NaN, which must not enter the pages.
  if (status.ok()) {
    std::byte* parcel = mailbox_.in_lane ? session_->lane().data() : mailbox_.spare;
    status = session_->Run(mailbox_.call, mailbox_.plan_number, parcel);
  }
  absl::MutexLock lock(&mutex_);
  failure_ = status;
  while (!unanswered_.empty() && unanswered_.front().ticket <= mailbox_.ticket) {
    unanswered_.pop_front();
  }
  mailbox_.failed = !status.ok();
  mailbox_.lane_is_open = session_->lane_is_open();
  mailbox_.known_plans = session_->known_plans();
  std::atomic_ref(mailbox_.wake.answered).store(1);
}

absl::Status StreamRelay::Check() {
  if (absl::MutexLock lock(&mutex_); failure_.ok()) return absl::OkStatus();
  // The calls that are enqueued by now must be dropped too.
  WINNOW_RETURN_IF_ERROR(device_->Synchronize());
  absl::MutexLock lock(&mutex_);
  return std::exchange(failure_, absl::OkStatus());
}

}  // namespace winnow::paged::remote
