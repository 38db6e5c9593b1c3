// Moves bytes into, out of and between pages.
#include "kernels/cuda/octet.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/fp8.h"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kBlocksPerCopy = 16;

__global__ void CopyKernel(const Copy* copies) {
  const Copy copy = copies[blockIdx.x];
  for (int64_t i = blockIdx.y * kThreads + threadIdx.x; i < copy.bytes / 8;
       i += int64_t{kBlocksPerCopy} * kThreads) {
    reinterpret_cast<uint64_t*>(copy.to)[i] = reinterpret_cast<const uint64_t*>(copy.from)[i];
  }
}

// A warp moves a key or a value.
__device__ void CopyRow(Address to, Address from, int bytes) {
  for (int i = Lane(); i < bytes / 16; i += 32) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
}

__device__ void Store(StoredRow row, DType dtype, Address from) {
  if (row.scale == nullptr) return CopyRow(row.data, from, row.dim * SizeOf(dtype));
  float x[8];
  float largest = 0;
  for (int i = Lane(); i < row.dim / 8; i += 32) {
    WidenOctet(from, dtype, i, x);
    for (const float value : x) largest = fmaxf(largest, fp8::Magnitude(value));
  }
  const float scale = fp8::ScaleFor(LaneMax(largest));
  if (Lane() == 0) *row.scale = scale;
  for (int i = Lane(); i < row.dim / 8; i += 32) {
    WidenOctet(from, dtype, i, x);
    uint64_t codes = 0;
    for (int c = 0; c < 8; ++c) codes |= uint64_t{fp8::Encode(x[c], scale, dtype)} << 8 * c;
    reinterpret_cast<uint64_t*>(row.data)[i] = codes;
  }
}

__device__ void Fetch(StoredRow row, DType dtype, Address to) {
  if (row.scale == nullptr) return CopyRow(to, row.data, row.dim * SizeOf(dtype));
  for (int c = Lane(); c < row.dim; c += 32) {
    SetElement(to, dtype, c, *row.scale * fp8::Decode(static_cast<uint8_t>(row.data[c])));
  }
}

// A block per run and head. It follows the previous kernel without overlapping it.
template <bool kIntoPage>
__global__ void MoveTokens(Geometry g, const TokenRun* runs) {
  ReleaseNext();
  const TokenRun run = runs[blockIdx.x];
  const int head = static_cast<int>(blockIdx.y);
  if (kIntoPage && head == 0 && Thread() == 0) *run.table_entry = run.page;

  Address block = run.page + g.head_offset(head);
  const int tokens = run.tokens.size();
  for (int i = Warp(); i < tokens * g.token_rows(); i += kWarps) {
    const bool key = i < tokens;
    const int nth = key ? i : i - tokens;
    const int token = run.tokens.begin + nth;
    const StoredRow inside = key ? g.key(block, token) : g.value(block, token);
    Address outside =
        (key ? run.k : run.v) + (int64_t{nth} * g.kv_heads + head) * inside.dim * SizeOf(g.dtype);
    kIntoPage ? Store(inside, g.dtype, outside) : Fetch(inside, g.dtype, outside);
  }
}

}  // namespace

bool CanOverlapKernels() {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, CopyKernel);
  return attributes.ptxVersion >= 90;
}

void CopyPages(std::span<const Copy> copies, Stream stream) {
  Launch(CopyKernel, {dim3(copies.size(), kBlocksPerCopy), kThreads}, stream.serial(),
         copies.data());
}

void Append(const Geometry& g, std::span<const TokenRun> runs, Stream stream) {
  Launch(MoveTokens<true>, {dim3(runs.size(), g.kv_heads), kThreads}, stream.serial(), g,
         runs.data());
}

void Read(const Geometry& g, std::span<const TokenRun> runs, Stream stream) {
  Launch(MoveTokens<false>, {dim3(runs.size(), g.kv_heads), kThreads}, stream.serial(), g,
         runs.data());
}

}  // namespace winnow::cuda
