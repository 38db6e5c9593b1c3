#include "server/rpc/poller.h"

#include <thread>

#include "winnow/spin.h"

namespace winnow {
namespace {

constexpr std::chrono::system_clock::time_point kAtOnce;
constexpr auto kNever = std::chrono::system_clock::time_point::max();
// Busy sessions poll for themselves, and a thread that polled beside them would slow them down. So
// Drive() then looks only this often, for the sessions that are asleep.
constexpr std::chrono::microseconds kNap(100);

}  // namespace

Poller::~Poller() {
  queue_->Shutdown();
  while (Deliver(kNever)) {
  }
}

bool Poller::Await(const Event& event) {
  busy_until_ = Clock::now() + kSpin;
  const auto poll = [&] {
    if (event.over.HasBeenNotified()) return true;
    if (const std::shared_lock lock(polling_, std::try_to_lock); lock) Deliver(kAtOnce);
    return event.over.HasBeenNotified();
  };
  if (!SpinUntil(poll)) event.over.WaitForNotification();
  return event.succeeded;
}

bool Poller::Drive(const Event& event) {
  while (!event.over.HasBeenNotified()) {
    if (Clock::now() < busy_until_.load()) {
      if (!Deliver(kAtOnce)) std::this_thread::sleep_for(kNap);
    } else if (const std::unique_lock lock(polling_); !event.over.HasBeenNotified()) {
      Deliver(kNever);
      busy_until_ = Clock::now() + kSpin;
    }
  }
  return event.succeeded;
}

bool Poller::Deliver(std::chrono::system_clock::time_point deadline) {
  void* tag = nullptr;
  bool ok = false;
  if (queue_->AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;
  static_cast<Event*>(tag)->succeeded = ok;
  static_cast<Event*>(tag)->over.Notify();
  return true;
}

}  // namespace winnow
