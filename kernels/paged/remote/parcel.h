// Moves a call's arrays into a parcel, and its results out. The CPU and a GPU run the same code, in
// which a thread does every `step`th word, from the `first` on.
#pragma once

#include <array>

#include "kernels/descriptor.h"
#include "winnow/remote_call.h"

namespace winnow::paged::remote {

// One of the caller's arrays, as [count, heads, row_bytes], and where it lies in a parcel.
struct Piece {
  Rows rows;
  int64_t count = 0;
  int heads = 1;
  int64_t row_bytes = 0;
  int64_t offset = 0;

  static Piece Flat(const void* data, int64_t bytes) {
    return {{static_cast<Address>(const_cast<void*>(data))}, data == nullptr ? 0 : 1, 1, bytes};
  }
  constexpr int64_t bytes() const { return count * heads * row_bytes; }

  WINNOW_ANYWHERE void Pack(Address parcel, int first, int step) const {
    ForEachWord(parcel, first, step, [](auto& own, auto& packed) { packed = own; });
  }
  WINNOW_ANYWHERE void Unpack(Address parcel, int first, int step) const {
    ForEachWord(parcel, first, step, [](auto& own, auto& packed) { own = packed; });
  }
  // With all bits set, a float is NaN in every dtype, and an entry of a list is padding.
  WINNOW_ANYWHERE void Spoil(int first, int step) const {
    ForEachWordOf<int>(nullptr, first, step, [](int& own, int* /*packed*/) { own = -1; });
  }

 private:
  struct alignas(16) Sixteen {
    std::byte bytes[16];
  };

  // In the widest words that the addresses allow.
  template <typename Visit>
  WINNOW_ANYWHERE void ForEachWord(Address parcel, int first, int step, const Visit& visit) const {
    Address packed = parcel + offset;
    const auto both = [&](auto& own, auto* other) { visit(own, *other); };
    const uintptr_t bits = reinterpret_cast<uintptr_t>(rows.data) | rows.token_stride |
                           rows.head_stride | row_bytes | reinterpret_cast<uintptr_t>(packed);
    if (bits % 16 == 0) return ForEachWordOf<Sixteen>(packed, first, step, both);
    if (bits % 4 == 0) return ForEachWordOf<int>(packed, first, step, both);
    ForEachWordOf<std::byte>(packed, first, step, both);
  }

  template <typename Word, typename Visit>
  WINNOW_ANYWHERE void ForEachWordOf(Address packed, int first, int step,
                                     const Visit& visit) const {
    const int64_t words = row_bytes / int{sizeof(Word)};
    for (int64_t i = first; i < count * heads * words; i += step) {
      const auto row = static_cast<int>(i / words);
      visit(reinterpret_cast<Word*>(rows.at(row / heads, row % heads))[i - row * words],
            packed == nullptr ? nullptr : reinterpret_cast<Word*>(packed) + i);
    }
  }
};

// Those that are not needed are empty.
struct Pieces {
  std::array<Piece, 4> all;

  constexpr int64_t bytes() const {
    int64_t sum = 0;
    for (const Piece& piece : all) sum += piece.bytes();
    return sum;
  }
  WINNOW_ANYWHERE void Pack(Address parcel, int first, int step) const {
    for (const Piece& piece : all) piece.Pack(parcel, first, step);
  }
  WINNOW_ANYWHERE void Unpack(Address parcel, int first, int step) const {
    for (const Piece& piece : all) piece.Unpack(parcel, first, step);
  }
  WINNOW_ANYWHERE void Spoil(int first, int step) const {
    for (const Piece& piece : all) piece.Spoil(first, step);
  }
};

// A call, and the arrays that it has on the caller's device.
struct Shipment {
  RemoteCall call;
  Pieces inputs;
  Piece plan;  // Its memory. A copy of pages has none.
  Pieces outputs;

  WINNOW_ANYWHERE uint64_t plan_number() const {
    return plan.count == 0 ? 0 : *reinterpret_cast<const uint64_t*>(plan.rows.data);
  }
};

}  // namespace winnow::paged::remote
