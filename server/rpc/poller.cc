#include "server/rpc/poller.h"

#include <thread>

#include "winnow/spin.h"

namespace winnow {
namespace {

constexpr std::chrono::system_clock::time_point kAtOnce;

}  // namespace

Poller::~Poller() {
  queue_->Shutdown();
  Next();
}

bool Poller::Next() {
  void* tag = nullptr;
  bool ok = false;
  while (true) {
    const bool quiet = Clock::now() > busy_until_.load();
    if (quiet && !bell_due_) asleep_ = bell_due_ = true;
    const auto status = queue_->AsyncNext(&tag, &ok, quiet ? decltype(kAtOnce)::max() : kAtOnce);
    if (status == grpc::CompletionQueue::SHUTDOWN) return false;
    if (status == grpc::CompletionQueue::TIMEOUT) {
      std::this_thread::yield();
    } else if (tag == &bell_) {
      bell_due_ = false;
    } else {
      return ok;
    }
  }
}

void Poller::Poll() {
  busy_until_ = Clock::now() + kSpin;
  if (asleep_ && asleep_.exchange(false)) {
    absl::MutexLock lock(&mutex_);
    bell_.emplace().Set(queue_.get(), kAtOnce, &bell_);
  }
  void* tag = nullptr;
  bool ok = false;
  empty_.AsyncNext(&tag, &ok, kAtOnce);
}

}  // namespace winnow
