// Moves a launch's inputs and outputs across the bus. A kernel does that as fast as the copy
// engine, starts sooner, and can tell the host that it is done without the driver.
#include <cuda/atomic>
#include <cuda/ptx>

#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/cuda/primitives/overlap.cuh"
#include "server/device/transfer.h"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kLoads = 4;
// A block has this many words of 16 bytes on their way at once.
constexpr int kPieceWords = kLoads * kThreads;

constexpr int64_t PiecesOf(const Copy& copy) { return CeilDiv(copy.bytes / 16, kPieceWords); }

__device__ void CopyPiece(const Copy& copy, int64_t piece) {
  const int64_t first = piece * kPieceWords + Thread();
  uint4 words[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int64_t word = first + i * kThreads;
    if (word < copy.bytes / 16) words[i] = __ldcv(reinterpret_cast<const uint4*>(copy.from) + word);
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int64_t word = first + i * kThreads;
    if (word < copy.bytes / 16) reinterpret_cast<uint4*>(copy.to)[word] = words[i];
  }
}

__global__ void __launch_bounds__(kThreads)
    TransferKernel(const __grid_constant__ TransferWork work) {
  AwaitPrevious();
  const uint64_t began = ::cuda::ptx::get_sreg_globaltimer();
  const uint64_t since = work.since == nullptr ? 0 : *work.since;
  int64_t piece = blockIdx.x;
  for (int i = 0; i < work.count; piece -= PiecesOf(work.copies[i++])) {
    for (; piece < PiecesOf(work.copies[i]); piece += gridDim.x) CopyPiece(work.copies[i], piece);
  }
  __syncthreads();
  if (Thread() > 0) return;
  if (work.reports != nullptr) {
    ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_system>(work.reports[blockIdx.x])
        .store(began > since ? began - since : 1, ::cuda::memory_order_release);
  }
  ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_device>(*work.ended)
      .fetch_max(::cuda::ptx::get_sreg_globaltimer(), ::cuda::memory_order_relaxed);
}

}  // namespace

int Transfer(const TransferWork& work, Stream stream) {
  int64_t pieces = 0;
  for (const Copy& copy : std::span(work.copies).first(work.count)) pieces += PiecesOf(copy);
  const auto blocks = static_cast<int>(std::clamp<int64_t>(pieces, 1, TransferWork::kMaxBlocks));
  Launch(TransferKernel, {dim3(blocks), kThreads}, stream, work);
  return blocks;
}

}  // namespace winnow::cuda
