#include "server/device/launch_queue.h"

#include <algorithm>
#include <atomic>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/operators/run.h"
#include "winnow/status_macros.h"

namespace winnow::cuda {
namespace {

// A launch that fails never reports, so the driver is asked now and then.
constexpr std::chrono::milliseconds kQueryEvery(2);

void Add(std::span<const Copy> copies, TransferWork& work) {
  for (const Copy& copy : copies) work.copies[work.count++] = copy;
}

}  // namespace

LaunchQueue::LaunchQueue(const DeviceKernels& kernels, const DeviceLimits& limits)
    : kernels_(kernels), limits_(limits) {
  for (cudaStream_t& stream : streams_) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaEventCreateWithFlags(&previous_, cudaEventDisableTiming);
}

LaunchQueue::~LaunchQueue() {
  cudaEventDestroy(previous_);
  for (cudaStream_t stream : streams_) cudaStreamDestroy(stream);
}

absl::StatusOr<std::unique_ptr<LaunchQueue>> LaunchQueue::Create(Backend& backend,
                                                                 const DeviceKernels& kernels,
                                                                 const DeviceLimits& limits) {
  auto queue = std::unique_ptr<LaunchQueue>(new LaunchQueue(kernels, limits));
  WINNOW_ASSIGN_OR_RETURN(queue->partials_, backend.Allocate(MostPartialsBytes(limits)));
  for (int slot = 0; slot < kSlots; ++slot) {
    WINNOW_ASSIGN_OR_RETURN(MirroredBuffer lists,
                            backend.AllocateMirrored(LaunchPlan::kBufferBytes));
    queue->plans_.emplace_back(kernels, std::move(lists));
  }
  WINNOW_ASSIGN_OR_RETURN(queue->reports_, backend.AllocateMirrored(kSlots * sizeof(Reports)));
  WINNOW_ASSIGN_OR_RETURN(queue->clocks_, backend.Allocate(kSlots * sizeof(uint64_t)));
  cudaMemsetAsync(queue->clocks_.get(), 0, kSlots * sizeof(uint64_t), queue->stream());
  return queue;
}

std::span<uint64_t> LaunchQueue::reports(int slot) const {
  return reinterpret_cast<Reports*>(reports_.host.get())[slot];
}

absl::Status LaunchQueue::Start(const LaunchParams& params) {
  const bool follows = in_flight_ > 0;
  const int slot = (oldest_ + in_flight_++) % kSlots;
  if (follows) std::swap(streams_[0], streams_[1]);
  const Stream on = {stream(), overlap_};

  LaunchPlan& plan = plans_[slot];
  PagedCall call = plan.Plan(params);
  call.batch.partials = reinterpret_cast<float*>(partials_.get());
  const std::span<const Copy> copies = plan.Add(params.copies);
  const std::span<const PageRead> reads = plan.Add(params.reads);

  TransferWork up = {.copies = {plan.upload()}, .count = 1, .ended = clock(slot)};
  Add(params.uploads, up);
  Transfer(up, on.serial());
  if (follows) {
    cudaEventRecord(previous_, streams_[1]);
    cudaStreamWaitEvent(stream(), previous_);
  }
  CopyBytes(copies, on);
  WINNOW_RETURN_IF_ERROR(kernels_.Run(call, stream(), Haste::kResult));
  ReadPages(params.pool, reads, on);
  const Target target = {stream(), limits_};
  for (const Operation& operation : params.operations) {
    std::visit([&](const auto& one) { Run(one, target); }, operation);
  }
  if (target.cleared_error != cudaSuccess) {
    return absl::InternalError(
        absl::StrCat("a launch failed: ", cudaGetErrorString(target.cleared_error)));
  }

  std::ranges::fill(reports(slot), 0);
  TransferWork down = {
      .ended = clock((slot + 1) % kSlots), .since = clock(slot), .reports = reports(slot).data()};
  Add(params.downloads, down);
  report_counts_[slot] = Transfer(down, on);
  next_query_ = std::chrono::steady_clock::now() + kQueryEvery;
  return absl::OkStatus();
}

std::optional<double> LaunchQueue::Collect() {
  const std::span<uint64_t> own = reports(oldest_).first(report_counts_[oldest_]);
  const auto arrived = [](uint64_t& report) { return std::atomic_ref(report).load() != 0; };
  if (std::ranges::all_of(own, arrived)) {
    oldest_ = (oldest_ + 1) % kSlots;
    --in_flight_;
    return static_cast<double>(std::ranges::min(own)) / 1e9;
  }
  if (const auto now = std::chrono::steady_clock::now(); now > next_query_) {
    next_query_ = now + kQueryEvery;
    cudaStreamQuery(stream());
  }
  return std::nullopt;
}

}  // namespace winnow::cuda
