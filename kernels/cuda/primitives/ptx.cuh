// The PTX instructions that CUDA C++ has no words for. Fragment layouts are those of the PTX ISA
// manual, where a lane is `4 * row + quad`.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace winnow::cuda {

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 bytes to shared memory. If not `present`, it reads nothing and writes zeros.
__device__ inline void CopyAsync(void* shared, const void* global, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
               "l"(global), "r"(present ? 16 : 0)
               : "memory");
}

__device__ inline void CopyWordAsync(void* shared, const void* global, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(SharedAddress(shared)),
               "l"(global), "r"(present ? 4 : 0)
               : "memory");
}

__device__ inline void PrefetchToL2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Unlike `if (wanted) value = *global`, this never waits for the load in order to merge it.
__device__ inline void LoadIf(bool wanted, const int* global, int& value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
               : "+r"(value)
               : "l"(global), "r"(int{wanted}));
}

// These two take an address in shared memory. Unlike atomicAdd(), the first spends nothing on
// combining the lanes, which pays where few of them add.
__device__ inline int AddTo(uint32_t counter, int amount) {
  asm volatile("atom.shared.add.u32 %0, [%1], %0;" : "+r"(amount) : "r"(counter) : "memory");
  return amount;
}

__device__ inline void StoreIf(bool wanted, uint32_t shared, uint64_t value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.shared.b64 [%0], %1; }" ::"r"(shared),
               "l"(value), "r"(int{wanted})
               : "memory");
}

// Closes a group of this thread's copies.
__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until only the latest kPending groups are still in flight.
template <int kPending>
__device__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline void AwaitCopies(int pending) {
  if (pending >= 2) return AwaitCopies<2>();
  pending == 1 ? AwaitCopies<1>() : AwaitCopies<0>();
}

// A numbered barrier of the block, for so many of its threads. Number 0 is that of __syncthreads().
__device__ inline void SyncThreads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
__device__ inline void ArriveAt(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Loads 8 x 8 matrices of 16-bit elements. Lane `8 * i + r` points at row r of matrix i.
__device__ inline uint4 LoadFourMatrices(uint32_t row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

__device__ inline uint4 LoadFourMatricesTransposed(uint32_t row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

__device__ inline uint4 LoadFourMatrices(const void* row) {
  return LoadFourMatrices(SharedAddress(row));
}
__device__ inline uint4 LoadFourMatricesTransposed(const void* row) {
  return LoadFourMatricesTransposed(SharedAddress(row));
}

__device__ inline uint32_t TransposeMatrix(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// c[16 x 8] += a[16 x 16] b[16 x 8]. A lane's c is (row, 2 quad), (row, 2 quad + 1), and the same
// two in row + 8.
template <typename T>
__device__ void Mma(uint4 a, uint2 b, float (&c)[4]) {
  if constexpr (std::is_same_v<T, __half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  }
}

// The same for a[16 x 8] b[8 x 8].
template <typename T>
__device__ void MmaHalfDepth(uint2 a, uint32_t b, float (&c)[4]) {
  if constexpr (std::is_same_v<T, __half>) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(b));
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(b));
  }
}

// c[16 x 8] += popcount(a[16 x 128 bits] & b[128 bits x 8]). A lane gives word `quad` of rows `row`
// and `row + 8` of a, and of column `row` of b.
__device__ inline void MmaBits(uint32_t a_upper, uint32_t a_lower, uint32_t b, int (&c)[4]) {
  asm("mma.sync.aligned.m16n8k128.row.col.s32.b1.b1.s32.and.popc {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a_upper), "r"(a_lower), "r"(b));
}

// The same over 256 bits, as two such halves.
__device__ inline void MmaBits(uint4 a, uint2 b, int (&c)[4]) {
  asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc {%0, %1, %2, %3}, "
      "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// c[16 x 8] += a[16 x 32] b[32 x 8], in signed bytes.
__device__ inline void MmaBytes(uint4 a, uint2 b, int (&c)[4]) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Four neighbouring lanes each have four values. The lane numbered `taker` among them adds each
// value's sum over the four lanes to its `sums`. Values are cut to 11 bits, and must be finite.
__device__ inline void AddQuadSums(const float* x, int taker, float (&sums)[4]) {
  // This is a[16 x 8] b[8 x 8] in tf32, where b has ones only in the taker's two columns.
  const auto ones = [&](int i) { return threadIdx.x % 32 / 4 == 2 * taker + i ? 0x3F800000 : 0; };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(x[0])), "r"(__float_as_uint(x[2])), "r"(__float_as_uint(x[1])),
        "r"(__float_as_uint(x[3])), "r"(ones(0)), "r"(ones(1)));
}

__device__ inline float Inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float Log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace winnow::cuda
