// The distribution's Abseil is built without ThreadSanitizer, which so cannot see its locks. These
// definitions take their place.
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

namespace absl {

Mutex::~Mutex() = default;

void Mutex::Lock() {
  while (mu_.exchange(1, std::memory_order_acquire) != 0) std::this_thread::yield();
}

void Mutex::Unlock() { mu_.store(0, std::memory_order_release); }

void Mutex::Await(const Condition& cond) {
  while (!cond.Eval()) {
    Unlock();
    std::this_thread::yield();
    Lock();
  }
}

void Mutex::LockWhen(const Condition& cond) {
  Lock();
  Await(cond);
}

Notification::~Notification() = default;

void Notification::Notify() { notified_yet_.store(true, std::memory_order_release); }

void Notification::WaitForNotification() const {
  while (!HasBeenNotified()) std::this_thread::yield();
}

}  // namespace absl
