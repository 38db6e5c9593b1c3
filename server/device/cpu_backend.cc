#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <queue>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "kernels/cpu/operators/run.h"
#include "kernels/cpu/primitives/rows.h"
#include "server/device/launch_plan.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

// OpenMP keeps a team of threads for every thread that enters a parallel region, and the engine
// runs on whichever thread brought it a request. So all regions are entered from this one.
class TeamLeader {
 public:
  TeamLeader() : thread_([this] { Serve(); }) {}
  ~TeamLeader() {
    absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }

  void Run(const std::function<void()>& work) {
    absl::MutexLock lock(&mutex_);
    work_ = &work;
    mutex_.Await(absl::Condition(this, &TeamLeader::Idle));
  }

 private:
  bool Idle() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return work_ == nullptr; }
  bool Needed() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !Idle() || stopping_; }

  void Serve() {
    absl::MutexLock lock(&mutex_);
    while (true) {
      mutex_.Await(absl::Condition(this, &TeamLeader::Needed));
      if (stopping_) return;
      (*std::exchange(work_, nullptr))();
    }
  }

  absl::Mutex mutex_;
  const std::function<void()>* work_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

void Transfer(std::span<const Copy> copies) {
  for (const auto& [from, to, bytes] : copies) {
    if (from == to || bytes == 0) continue;
    from == nullptr ? std::memset(to, 0, bytes) : std::memcpy(to, from, bytes);
  }
}

void ReadPages(const PagePool& pool, std::span<const PageRead> reads) {
  // Fewer than this take less time than waking the other threads.
  constexpr size_t kParallelReads = 16;
  const Geometry& g = pool.geometry;
#pragma omp parallel for if (reads.size() >= kParallelReads)
  for (const PageRead& read : reads) {
    for (int i = 0; i < read.positions.size(); ++i) {
      for (int head = 0; head < g.kv_heads; ++head) {
        const StoredToken token = pool.InPage(read.page, head, read.positions.begin + i);
        cpu::Fetch(token.key, g.dtype, read.k.at(i, head));
        if (!g.value_in_key) cpu::Fetch(token.value, g.dtype, read.v.at(i, head));
      }
    }
  }
}

// Its two sides are the same bytes.
MirroredBuffer PlanBuffer() {
  Buffer host(new std::byte[LaunchPlan::kBufferBytes], std::default_delete<std::byte[]>());
  Buffer alias(host.get(), [](std::byte*) {});
  return {std::move(host), std::move(alias)};
}

class CpuBackend final : public Backend {
 public:
  std::string device() const override { return "cpu"; }
  std::string device_name() const override {
    return absl::StrCat("CPU, ", omp_get_max_threads(), " threads");
  }

  int heads_per_pass() const override { return 8; }

  // Pages become resident as they are first written.
  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) {
      return absl::ErrnoToStatus(errno, absl::StrCat("cannot map ", bytes, " bytes"));
    }
    return Buffer(static_cast<std::byte*>(data), [bytes](std::byte* p) { munmap(p, bytes); });
  }

  absl::StatusOr<Buffer> AllocateHost(size_t bytes) override { return Allocate(bytes); }

  absl::StatusOr<MirroredBuffer> AllocateMirrored(size_t bytes) override {
    WINNOW_ASSIGN_OR_RETURN(Buffer host, Allocate(bytes));
    WINNOW_ASSIGN_OR_RETURN(Buffer alias, Pin({host.get(), bytes}));
    return MirroredBuffer{.host = std::move(host), .device = std::move(alias)};
  }

  absl::StatusOr<Buffer> Pin(std::span<std::byte> host) override {
    return Buffer(host.data(), [](std::byte*) {});
  }

  absl::Status Start(const LaunchParams& params) override {
    Transfer(params.uploads);
    PagedCall call = plan_.Plan(params);
    partials_.resize(call.bounds.PartialsBytes(params.pool.geometry) / sizeof(float));
    call.batch.partials = partials_.data();
    absl::Status status;
    launches_.push(Time([&] {
      Transfer(params.copies);
      status = CpuKernels().Run(call, nullptr, Haste::kResult);
      ReadPages(params.pool, params.reads);
      for (const Operation& operation : params.operations) {
        std::visit([](const auto& one) { cpu::Run(one); }, operation);
      }
    }));
    Transfer(params.downloads);
    return status;
  }
  absl::StatusOr<std::optional<double>> Collect() override {
    const double seconds = launches_.front();
    launches_.pop();
    return seconds;
  }

 private:
  double Time(const std::function<void()>& work) {
    const auto start = std::chrono::steady_clock::now();
    leader_.Run(work);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  LaunchPlan plan_{CpuKernels(), PlanBuffer()};
  std::vector<float> partials_;
  std::queue<double> launches_;  // The times of those that are yet to be collected.
  TeamLeader leader_;
};

}  // namespace

std::unique_ptr<Backend> CreateCpuBackend() { return std::make_unique<CpuBackend>(); }

}  // namespace winnow
