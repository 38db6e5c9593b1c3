// Stores one head of a piece of new tokens, by a block of threads.
#pragma once

#include "kernels/cuda/primitives/find.cuh"
#include "kernels/cuda/primitives/octet.cuh"
#include "kernels/fp8.h"

namespace winnow::cuda {

// One head of consecutive tokens in one page, and the rows that they come from.
struct PieceRows {
  const PagePool& pool;
  const Operands& operands;
  int page;
  int head;
  int first_row;
  Range positions;

  __device__ StoredRow to(int i, bool key) const {
    const StoredToken token = pool.InPage(page, head, positions.begin + i);
    return key ? token.key : token.value;
  }
  __device__ const std::byte* from(int i, bool key) const {
    return (key ? operands.k : operands.v).at(first_row + i, head);
  }
};

__device__ inline void StoreAsTheyAre(const PieceRows& rows) {
  constexpr int kLoads = 4;  // In flight, per thread.
  const Geometry& g = rows.pool.geometry;
  const unsigned key_chunks = g.key_bytes() / 16;
  const unsigned chunks = g.token_bytes() / 16;
  const unsigned end = rows.positions.size() * chunks;
#pragma unroll 1
  for (unsigned first = Thread(); first < end; first += kLoads * Threads()) {
    uint4 loaded[kLoads];
    uint4* targets[kLoads];
#pragma unroll
    for (unsigned i = 0, at = first; i < kLoads; ++i, at += Threads()) {
      if (at >= end) break;
      const auto token = static_cast<int>(at / chunks);
      const bool key = at % chunks < key_chunks;
      const unsigned chunk = at % chunks - (key ? 0 : key_chunks);
      loaded[i] = reinterpret_cast<const uint4*>(rows.from(token, key))[chunk];
      targets[i] = reinterpret_cast<uint4*>(rows.to(token, key).data) + chunk;
    }
#pragma unroll
    for (unsigned i = 0, at = first; i < kLoads; ++i, at += Threads()) {
      if (at < end) *targets[i] = loaded[i];
    }
  }
}

// Eight lanes take a key or a value.
__device__ inline void StoreAsFp8(const PieceRows& rows) {
  const Geometry& g = rows.pool.geometry;
  const int count = rows.positions.size() * g.token_rows();
#pragma unroll 1
  for (int i = Thread() / 8; i - Lane() / 8 < count; i += Threads() / 8) {
    const bool key = i < rows.positions.size();
    const int token = key ? i : i - rows.positions.size();
    const std::byte* from = rows.from(token, key);
    const StoredRow to = rows.to(token, key);
    const int octets = i < count ? to.dim / 8 : 0;
    float x[8];
    float largest = 0;
    for (int octet = Lane() % 8; octet < octets; octet += 8) {
      WidenOctet(from, g.dtype, octet, x);
      for (const float value : x) largest = fmaxf(largest, fp8::Magnitude(value));
    }
    const float scale = fp8::ScaleFor(LaneMax<1, 8>(largest));
    if (octets > 0 && Lane() % 8 == 0) *to.scale = scale;
    for (int octet = Lane() % 8; octet < octets; octet += 8) {
      WidenOctet(from, g.dtype, octet, x);
      uint64_t codes = 0;
      for (int c = 0; c < 8; ++c) codes |= uint64_t{fp8::Encode(x[c], scale, g.dtype)} << 8 * c;
      reinterpret_cast<uint64_t*>(to.data)[octet] = codes;
    }
  }
}

// For these of a write's positions.
__device__ inline PieceRows RowsOf(const PagedBatch& batch, const PlannedWrite& write,
                                   Range positions, int head) {
  return {batch.pool,
          batch.OperandsOf(write),
          batch.pool.PageOf(batch.TablesOf(write), positions.begin),
          head,
          write.first_row + positions.begin - write.position,
          positions};
}

__device__ inline void Store(const PieceRows& rows) {
  rows.pool.geometry.fp8 ? StoreAsFp8(rows) : StoreAsTheyAre(rows);
}

__device__ inline void StorePiece(const PagedBatch& batch, int piece, int head) {
  const int pieces = batch.work().pieces;
  const PlannedWrite& write = WarpFind::Write(batch, &PlannedWrite::pieces_before, piece);
  if (piece < pieces) Store(RowsOf(batch, write, write.Piece(batch.geometry(), piece), head));
}

}  // namespace winnow::cuda
