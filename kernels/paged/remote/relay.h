#pragma once

#include <deque>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/paged/remote/relay_device.h"
#include "winnow/remote_pages.h"

namespace winnow::paged::remote {

// Has a thread that takes the calls which a GPU posts to the server. It is also the watchdog: a
// session gives up on a server that is lost or late, so every call gets an answer. Thread-safe.
class StreamRelay final : public Relay {
 public:
  static absl::StatusOr<std::unique_ptr<Relay>> Create(std::unique_ptr<RelayDevice> device,
                                                       std::unique_ptr<PageSession> session,
                                                       const std::string& server_uuid);
  // It first serves what is enqueued. A graph that is replayed later gets NaN.
  ~StreamRelay() override;

  RelayDevice& device() const { return *device_; }
  // Outside a graph, it holds the pages' lease until the call is done.
  absl::Status Enqueue(const Shipment& shipment, std::shared_ptr<void> lease, void* stream)
      ABSL_LOCKS_EXCLUDED(enqueuing_, mutex_);
  absl::Status Check() override ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Unanswered {
    uint64_t ticket;
    std::shared_ptr<void> lease;
  };

  StreamRelay(std::unique_ptr<RelayDevice> device, std::unique_ptr<PageSession> session,
              RelayDevice::Memory lane, Mailbox& mailbox);

  // False once it is to stop.
  bool AwaitPost(const std::stop_token& stop) const;
  void Answer() ABSL_LOCKS_EXCLUDED(mutex_);

  const std::unique_ptr<RelayDevice> device_;
  const std::unique_ptr<PageSession> session_;
  const RelayDevice::Memory lane_;  // As the device finds it.
  Mailbox& mailbox_;

  // A launch may block until the stream has moved on, so the relay's thread never takes this.
  absl::Mutex enqueuing_;
  // Each is larger than the last. A graph may use any of them.
  std::vector<RelayDevice::Memory> spares_ ABSL_GUARDED_BY(enqueuing_);
  int64_t spare_bytes_ ABSL_GUARDED_BY(enqueuing_) = 0;
  uint64_t tickets_ ABSL_GUARDED_BY(enqueuing_) = 0;

  absl::Mutex mutex_;
  std::deque<Unanswered> unanswered_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);

  std::jthread thread_;
};

}  // namespace winnow::paged::remote
