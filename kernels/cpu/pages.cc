// Moves bytes into, out of and between pages.
#include <cstring>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/rows.h"

namespace winnow::cpu {
namespace {

// Fewer runs than this take less time than waking the other threads.
constexpr size_t kParallelRuns = 64;

// Calls `move(in_page, dtype, outside)` for each key and value of a run.
template <typename Move>
void ForEachRow(const Geometry& g, const TokenRun& run, const Move& move) {
  int64_t row = 0;
  for (int token = run.tokens.begin; token < run.tokens.end; ++token) {
    for (int head = 0; head < g.kv_heads; ++head, ++row) {
      Address block = run.page + g.head_offset(head);
      move(g.key(block, token), g.dtype, run.k + row * g.key_bytes());
      if (g.value_in_key) continue;
      move(g.value(block, token), g.dtype, run.v + row * g.value_bytes());
    }
  }
}

}  // namespace

void CopyPages(std::span<const Copy> copies) {
  for (const Copy& copy : copies) std::memcpy(copy.to, copy.from, copy.bytes);
}

void Run(const CopyParams& params) {
  params.from == nullptr ? std::memset(params.to, 0, params.bytes)
                         : std::memcpy(params.to, params.from, params.bytes);
}

void Append(const Geometry& geometry, std::span<const TokenRun> runs) {
#pragma omp parallel for if (runs.size() >= kParallelRuns)
  for (const TokenRun& run : runs) ForEachRow(geometry, run, Stow);
  for (const TokenRun& run : runs) *run.table_entry = run.page;
}

void Read(const Geometry& geometry, std::span<const TokenRun> runs) {
#pragma omp parallel for if (runs.size() >= kParallelRuns)
  for (const TokenRun& run : runs) ForEachRow(geometry, run, Fetch);
}

}  // namespace winnow::cpu
