#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "kernels/paged/remote/relay_device.h"

namespace winnow::paged::remote {

// A thread that runs work in order, behind its caller's back, or records it as a graph.
class SimulatedStream {
 public:
  using Work = std::function<void()>;
  using Graph = std::vector<Work>;

  ~SimulatedStream() { Enqueue(nullptr); }

  void Enqueue(Work work) {
    if (capturing()) return captured_->push_back(std::move(work));
    absl::MutexLock lock(&mutex_);
    queue_.push_back(std::move(work));
  }
  void Synchronize() {
    const absl::MutexLock lock(&mutex_, absl::Condition(this, &SimulatedStream::Idle));
  }

  bool capturing() const { return captured_ != nullptr; }
  Graph Capture(const Work& calls) {
    Graph graph;
    captured_ = &graph;
    calls();
    captured_ = nullptr;
    return graph;
  }
  void Replay(const Graph& graph) {
    for (const Work& work : graph) Enqueue(work);
  }

 private:
  bool Idle() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return queue_.empty(); }
  bool Busy() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !Idle(); }

  void Serve() {
    while (true) {
      mutex_.LockWhen(absl::Condition(this, &SimulatedStream::Busy));
      const Work work = queue_.front();
      mutex_.Unlock();
      if (work == nullptr) return;
      work();
      absl::MutexLock lock(&mutex_);
      queue_.pop_front();
    }
  }

  Graph* captured_ = nullptr;
  absl::Mutex mutex_;
  std::deque<Work> queue_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_{[this] { Serve(); }};
};

// Runs the code of the relay's kernels on such a stream, with host memory for the device's.
class SimulatedGpu final : public RelayDevice {
 public:
  static constexpr char kUuid[] = "simulated";

  SimulatedGpu(SimulatedStream& stream, std::atomic<int>& calls_in_lane)
      : stream_(stream), calls_in_lane_(calls_in_lane) {}

  std::string uuid() const override { return kUuid; }
  absl::StatusOr<Memory> AllocatePinned(int64_t bytes) override {
    constexpr std::align_val_t kAlignment{256};
    return Memory(new (kAlignment) std::byte[bytes],
                  [](std::byte* data) { operator delete[](data, kAlignment); });
  }
  absl::StatusOr<Memory> Pin(std::span<std::byte> host) override {
    return Memory(host.data(), [](std::byte*) {});
  }

  bool IsCapturing(void* /*stream*/) const override { return stream_.capturing(); }
  absl::Status Fill(const Pieces& batch, Address plan, void* /*stream*/) override {
    stream_.Enqueue([=] {
      static uint64_t fillings = 0;
      *reinterpret_cast<uint64_t*>(plan) = ++fillings;
      AsKernel([&](int first) { batch.Pack(plan, first, kThreads); });
    });
    return absl::OkStatus();
  }
  absl::Status Enqueue(const Exchange& exchange, void* /*stream*/) override {
    stream_.Enqueue([exchange, &calls_in_lane = calls_in_lane_] {
      Mailbox& mailbox = *exchange.mailbox;
      AsKernel([&](int first) { exchange.Post(exchange.RouteOut(), first, kThreads); });
      calls_in_lane += mailbox.in_lane ? 1 : 0;
      std::atomic_ref(mailbox.posted).store(1);
      while ((std::atomic_ref(mailbox.wake.answered) | std::atomic_ref(mailbox.wake.closed)) == 0) {
        std::this_thread::yield();
      }
      AsKernel([&](int first) { exchange.Collect(exchange.RouteBack(), first, kThreads); });
    });
    return absl::OkStatus();
  }
  absl::Status Synchronize() override {
    stream_.Synchronize();
    return absl::OkStatus();
  }

 private:
  static constexpr int kThreads = 3;

  static void AsKernel(const std::function<void(int)>& thread) {
    for (int first = 0; first < kThreads; ++first) thread(first);
  }

  SimulatedStream& stream_;
  std::atomic<int>& calls_in_lane_;
};

}  // namespace winnow::paged::remote
