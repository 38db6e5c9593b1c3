// Moves bytes within the device: between pages, into page tables, and out of pages.
#include "kernels/cuda/primitives/octet.cuh"
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/fp8.h"
#include "server/device/transfer.h"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kBlocksPerCopy = 16;

template <typename Word>
__device__ void CopyWords(const Copy& copy, int64_t first, int64_t step) {
  for (int64_t i = first; i < copy.bytes / int{sizeof(Word)}; i += step) {
    reinterpret_cast<Word*>(copy.to)[i] =
        copy.from == nullptr ? Word{} : reinterpret_cast<const Word*>(copy.from)[i];
  }
}

__global__ void CopyKernel(const Copy* copies) {
  const Copy copy = copies[blockIdx.x];
  const uintptr_t bits =
      reinterpret_cast<uintptr_t>(copy.from) | reinterpret_cast<uintptr_t>(copy.to) | copy.bytes;
  const int first = static_cast<int>(blockIdx.y) * kThreads + Thread();
  bits % 16 == 0 ? CopyWords<uint4>(copy, first, kBlocksPerCopy * kThreads)
                 : CopyWords<int>(copy, first, kBlocksPerCopy * kThreads);
}

// By a warp.
__device__ void ReadRow(StoredRow row, DType dtype, Address to) {
  if (row.scale == nullptr) {
    return CopyWords<uint4>({row.data, to, row.dim * SizeOf(dtype)}, Lane(), 32);
  }
  for (int c = Lane(); c < row.dim; c += 32) {
    SetElement(to, dtype, c, *row.scale * fp8::Decode(static_cast<uint8_t>(row.data[c])));
  }
}

// A block per read and head.
__global__ void ReadKernel(const __grid_constant__ PagePool pool, const PageRead* reads) {
  const Geometry& g = pool.geometry;
  const PageRead read = reads[blockIdx.x];
  const auto head = static_cast<int>(blockIdx.y);
  for (int i = Warp(); i < read.positions.size(); i += kWarps) {
    const StoredToken token = pool.InPage(read.page, head, read.positions.begin + i);
    ReadRow(token.key, g.dtype, read.k.at(i, head));
    if (!g.value_in_key) ReadRow(token.value, g.dtype, read.v.at(i, head));
  }
}

}  // namespace

void CopyBytes(std::span<const Copy> copies, Stream stream) {
  if (copies.empty()) return;
  Launch(CopyKernel, {dim3(copies.size(), kBlocksPerCopy), kThreads}, stream.serial(),
         copies.data());
}

void ReadPages(const PagePool& pool, std::span<const PageRead> reads, Stream stream) {
  if (reads.empty()) return;
  Launch(ReadKernel, {dim3(reads.size(), pool.geometry.kv_heads), kThreads}, stream.serial(), pool,
         reads.data());
}

}  // namespace winnow::cuda
