// Moves bytes into, out of and between pages.
#include "kernels/cuda/launch.h"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerCopy = 8;

__global__ void CopyKernel(const Copy* copies) {
  const Copy copy = copies[blockIdx.x];
  for (int64_t i = blockIdx.y * kThreads + threadIdx.x; i < copy.bytes / 8;
       i += int64_t{kBlocksPerCopy} * kThreads) {
    reinterpret_cast<uint64_t*>(copy.to)[i] = reinterpret_cast<const uint64_t*>(copy.from)[i];
  }
}

// A block moves one head of one run, 16 bytes per thread.
template <bool kIntoPage>
__global__ void MoveTokens(Geometry g, const TokenRun* runs) {
  const TokenRun run = runs[blockIdx.x];
  const int head = static_cast<int>(blockIdx.y);
  if (kIntoPage && head == 0 && threadIdx.x == 0) *run.table_entry = run.page;

  const int bytes = run.tokens.size() * g.token_bytes();
  for (int i = 16 * static_cast<int>(threadIdx.x); i < bytes; i += 16 * kThreads) {
    const int token = run.tokens.begin + i / g.token_bytes();
    const int64_t row = int64_t{token - run.tokens.begin} * g.kv_heads + head;
    const int byte = i % g.token_bytes();
    const int value_byte = byte - g.key_bytes();
    auto* inside = reinterpret_cast<uint4*>(
        run.page + g.head_offset(head) +
        (value_byte < 0 ? g.key_offset(token) + byte : g.value_offset(token) + value_byte));
    auto* outside =
        reinterpret_cast<uint4*>(value_byte < 0 ? run.k + row * g.key_bytes() + byte
                                                : run.v + row * g.value_bytes() + value_byte);
    *(kIntoPage ? inside : outside) = *(kIntoPage ? outside : inside);
  }
}

}  // namespace

void CopyPages(std::span<const Copy> copies, cudaStream_t stream) {
  CopyKernel<<<dim3(copies.size(), kBlocksPerCopy), kThreads, 0, stream>>>(copies.data());
}

void Append(const Geometry& g, std::span<const TokenRun> runs, cudaStream_t stream) {
  MoveTokens<true><<<dim3(runs.size(), g.kv_heads), kThreads, 0, stream>>>(g, runs.data());
}

void Read(const Geometry& g, std::span<const TokenRun> runs, cudaStream_t stream) {
  MoveTokens<false><<<dim3(runs.size(), g.kv_heads), kThreads, 0, stream>>>(g, runs.data());
}

}  // namespace winnow::cuda
