// Where pages lie. An address is `base + number * stride` in 64 bits, so the same kernels serve an
// engine's own tensors and the server's arena, which holds pages of many sizes at a small stride.
#pragma once

#include "kernels/geometry.h"

namespace winnow {

// An array of [pages, kv_heads, rows of a page]. Strides are in bytes.
struct PageArray {
  Address base = nullptr;
  int64_t page_stride = 0;
  int64_t head_stride = 0;
  int row_stride = 0;

  bool operator==(const PageArray&) const = default;

  constexpr Address at(int page, int head, int row) const {
    // An unsigned number takes fewer instructions to multiply.
    return base + head * head_stride + static_cast<uint32_t>(page) * page_stride +
           int64_t{row} * row_stride;
  }
};

// A key or a value in a page.
struct StoredRow {
  Address data;
  float* scale;  // Null unless `data` holds FP8 codes.
  int dim;
};

struct StoredToken {
  StoredRow key;
  StoredRow value;

  // Its rows in chunks of 16 bytes: those of the key, and then any of the value.
  static constexpr int Chunks(const Geometry& g) { return g.stored_bytes(g.token_channels()) / 16; }
  constexpr Address chunk(const Geometry& g, int nth) const {
    const int past_key = 16 * nth - g.stored_bytes(g.head_dim);
    return past_key < 0 ? key.data + int64_t{16} * nth : value.data + past_key;
  }
  // With FP8 only.
  constexpr void CopyScalesTo(const StoredToken& other) const {
    *other.key.scale = *key.scale;
    *other.value.scale = *value.scale;
  }
};

// These arrays have a row per token.
struct KvArrays {
  PageArray keys;
  PageArray values;  // With value_in_key, the same as the keys.
  PageArray scales;  // With FP8: the key's, and then any for the value.

  bool operator==(const KvArrays&) const = default;

  // For pages of `tokens` tokens, in which each head has its keys, then its values, then its
  // scales.
  static constexpr KvArrays Packed(const Geometry& g, Address base, int64_t page_stride,
                                   int64_t tokens) {
    const auto after = [&](int channels, int row_bytes) {
      return PageArray{base + tokens * g.stored_bytes(channels), page_stride,
                       tokens * g.token_bytes(), row_bytes};
    };
    const PageArray keys = after(0, g.stored_bytes(g.head_dim));
    return {keys, g.value_in_key ? keys : after(g.head_dim, g.stored_bytes(g.value_dim)),
            after(g.token_channels(), g.scale_bytes())};
  }

  // The same pages, in which this head is head 0.
  constexpr KvArrays OfHead(int head) const {
    KvArrays one = *this;
    for (PageArray* array : {&one.keys, &one.values, &one.scales})
      array->base = array->at(0, head, 0);
    return one;
  }

  // The key that lies so many rows further on in the same page.
  constexpr StoredRow KeyAfter(StoredRow key, int64_t rows) const {
    const int64_t floats = rows * scales.row_stride / int{sizeof(float)};
    return {key.data + rows * keys.row_stride, key.scale ? key.scale + floats : nullptr, key.dim};
  }

  WINNOW_ANYWHERE StoredToken at(const Geometry& g, int page, int head, int row) const {
    StoredToken token = {{keys.at(page, head, row), nullptr, g.head_dim},
                         {values.at(page, head, row), nullptr, g.value_dim}};
    if (g.fp8) {
      token.key.scale = reinterpret_cast<float*>(scales.at(page, head, row));
      token.value.scale = token.key.scale + g.token_rows() - 1;
    }
    return token;
  }
};

// One layer of one sequence, as page numbers. The two differ only if representations lie in another
// memory than keys and values do.
struct PageTables {
  const int* kv;
  const int* representations;
};

struct PagePool {
  Geometry geometry;
  KvArrays kv;
  PageArray representations;  // A row per unit.
  uint32_t reciprocal = CeilDiv(uint64_t{1} << 32, std::max(2, geometry.page_tokens / 32));

  bool operator==(const PagePool&) const = default;

  // Memory that holds pages at a fixed distance.
  struct Memory {
    Address base;
    int64_t page_stride;
  };
  static constexpr PagePool Packed(const Geometry& g, Memory kv, Memory representations) {
    return {g,
            KvArrays::Packed(g, kv.base, kv.page_stride, g.page_tokens),
            {representations.base, representations.page_stride,
             int64_t{g.page_units()} * g.unit_bytes(), g.unit_bytes()}};
  }

  // A *position* counts a sequence's tokens. This is position / page_tokens, which attention needs
  // for every key, with no division. It is exact for up to 2¹⁶ tokens a page.
  constexpr int TableIndex(unsigned position) const {
    return static_cast<int>(uint64_t{position / 32} * reciprocal >> 32);
  }
  constexpr int PageOf(PageTables tables, unsigned position) const {
    return tables.kv[TableIndex(position)];
  }
  constexpr int RowOf(int position) const {
    return position - TableIndex(position) * geometry.page_tokens;
  }
  WINNOW_ANYWHERE StoredToken InPage(int page, int head, int position) const {
    return kv.at(geometry, page, head, RowOf(position));
  }
  WINNOW_ANYWHERE StoredToken Token(PageTables tables, int head, int position) const {
    return InPage(PageOf(tables, position), head, position);
  }
  // The representation of a sequence's nth unit.
  constexpr Address Unit(PageTables tables, int head, int nth) const {
    const int index = TableIndex(nth * geometry.unit_tokens());
    return UnitInPage(tables.representations[index], head, nth);
  }
  constexpr Address UnitInPage(int page, int head, int nth) const {
    return representations.at(page, head,
                              RowOf(nth * geometry.unit_tokens()) >> geometry.unit_shift());
  }
};

}  // namespace winnow
