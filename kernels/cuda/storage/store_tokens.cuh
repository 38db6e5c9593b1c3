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

// A thread takes the same 16 bytes of several tokens, so its addresses are evenly spaced.
template <int kLoads>
__device__ void StoreAsTheyAre(const PieceRows& rows) {
  const Geometry& g = rows.pool.geometry;
  const int chunks = g.token_bytes() / 16;
  const int token_threads = min(chunks, Threads());
  const int abreast = Threads() / token_threads;
  const int first = Thread() / token_threads;
  const int count = first < abreast ? CeilDiv(rows.positions.size() - first, abreast) : 0;
#pragma unroll 1
  for (int chunk = Thread() % token_threads; chunk < chunks; chunk += token_threads) {
    const bool key = 16 * chunk < g.key_bytes();
    const int byte = 16 * chunk - (key ? 0 : g.key_bytes());
    const std::byte* from = rows.from(first, key) + byte;
    std::byte* to = rows.to(first, key).data + byte;
    const int64_t from_step = abreast * (key ? rows.operands.k : rows.operands.v).token_stride;
    const int64_t to_step = abreast * (key ? rows.pool.kv.keys : rows.pool.kv.values).row_stride;
#pragma unroll 1
    for (int left = count; left > 0; left -= kLoads) {
      uint4 loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i, from += from_step) {
        if (i < left) loaded[i] = *reinterpret_cast<const uint4*>(from);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i, to += to_step) {
        if (i < left) *reinterpret_cast<uint4*>(to) = loaded[i];
      }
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

// With this many loads in flight per thread.
template <int kLoads>
__device__ void Store(const PieceRows& rows) {
  rows.pool.geometry.fp8 ? StoreAsFp8(rows) : StoreAsTheyAre<kLoads>(rows);
}

__device__ inline void StorePiece(const PagedBatch& batch, int piece, int head) {
  const int pieces = batch.work().pieces;
  const PlannedWrite& write = WarpFind::Write(batch, &PlannedWrite::pieces_before, piece);
  if (piece < pieces) Store<4>(RowsOf(batch, write, write.Piece(batch.geometry(), piece), head));
}

}  // namespace winnow::cuda
