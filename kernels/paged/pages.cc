#include "kernels/paged/arrays.h"
#include "kernels/paged/impl.h"
#include "kernels/paged/remote/calls.h"
#include "kernels/settings.h"
#include "winnow/status_macros.h"

namespace winnow::paged {
namespace {

absl::Status CheckCount(int64_t count) {
  return CheckRange("the number of pages", count, 1, std::numeric_limits<int>::max());
}

absl::StatusOr<Pages::Impl> OnDevice(const PagePool& pool, int64_t count, int device,
                                     const std::optional<Array>& channel_scales) {
  Pages::Impl pages = {pool, static_cast<int>(count), device, &CpuKernels()};
  if (channel_scales) {
    const Geometry& g = pool.geometry;
    WINNOW_RETURN_IF_ERROR(CheckTakesChannelScales(g));
    WINNOW_RETURN_IF_ERROR(CheckRowMajor(*channel_scales, {"channel_scales",
                                                           device,
                                                           DType::kFloat32,
                                                           {g.kv_heads, g.head_dim},
                                                           "[kv_heads, head_dim]"}));
    pages.channel_scales = {static_cast<const float*>(channel_scales->data)};
  }
  if (device != kCpu) {
    WINNOW_ASSIGN_OR_RETURN(pages.kernels, CudaKernels(device));
  }
  return pages;
}

absl::StatusOr<PageSpec> SpecOf(const PageArrays& arrays) {
  const Array::Sizes& keys = arrays.keys.shape;
  WINNOW_RETURN_IF_ERROR(CheckShape(keys, "keys", {kAny, kAny, kAny, kAny},
                                    "[pages, kv_heads, page_tokens, head_dim]"));
  WINNOW_RETURN_IF_ERROR(CheckShape(arrays.values.shape, "values",
                                    {keys[0], keys[1], keys[2], kAny},
                                    "[pages, kv_heads, page_tokens, value_dim]"));
  WINNOW_RETURN_IF_ERROR(CheckCount(keys[0]));
  const bool fp8 = arrays.fp8_scales.has_value();
  if ((fp8 || arrays.keys.dtype == DType::kUInt8) && !(fp8 && arrays.dtype)) {
    return Invalid("FP8 pages need both fp8_scales and the dtype of q, k and v");
  }
  return PageSpec{.kv_heads = keys[1],
                  .head_dim = keys[3],
                  .dtype = arrays.dtype.value_or(arrays.keys.dtype),
                  .value_dim = arrays.values.shape[3],
                  .value_in_key = arrays.values.data == arrays.keys.data,
                  .fp8 = fp8,
                  .page_tokens = keys[2],
                  .block_size = arrays.block_size,
                  .representation = arrays.representation};
}

// For an array of [pages, kv_heads, page_tokens, ...].
absl::StatusOr<PageArray> TokenArray(const Array& array, const Wanted& wanted, int alignment = 16) {
  WINNOW_ASSIGN_OR_RETURN(const Array::Sizes strides, RowStrides(array, wanted, alignment));
  WINNOW_RETURN_IF_ERROR(CheckRange(absl::StrCat("the distance of tokens in ", wanted.field),
                                    strides[2], 1, std::numeric_limits<int>::max()));
  return PageArray{static_cast<Address>(array.data), strides[0], strides[1],
                   static_cast<int>(strides[2])};
}

}  // namespace

Pages::Pages(const Impl& impl) : impl_(std::make_shared<Impl>(impl)) {}

Pages::Pages(std::shared_ptr<RemotePages> remote)
    : Pages(Impl{.pool = {*MakeGeometry(remote->spec)},
                 .count = static_cast<int>(remote->count),
                 .device = kCpu,
                 .kernels = &CpuKernels(),
                 .remote = std::move(remote)}) {}

absl::StatusOr<int64_t> Pages::Bytes(const PageSpec& spec, int64_t count) {
  WINNOW_ASSIGN_OR_RETURN(const Geometry g, MakeGeometry(spec));
  const int64_t bytes = g.kv_page_bytes() + g.representation_page_bytes();
  WINNOW_RETURN_IF_ERROR(CheckCount(count));
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the number of pages", count, 1, std::numeric_limits<int64_t>::max() / bytes));
  return count * bytes;
}

absl::StatusOr<Pages> Pages::Allocate(const PageSpec& spec, int64_t count, const Array& memory,
                                      const std::optional<Array>& channel_scales) {
  WINNOW_ASSIGN_OR_RETURN(const int64_t bytes, Bytes(spec, count));
  WINNOW_ASSIGN_OR_RETURN(Address base, MemoryOf(memory, "memory", memory.device, bytes));
  const Geometry g = *MakeGeometry(spec);
  // The sketches come after all keys and values, whose rows then stay on whole cache lines.
  const PagePool pool =
      PagePool::Packed(g, {base, g.kv_page_bytes()},
                       {base + count * g.kv_page_bytes(), g.representation_page_bytes()});
  WINNOW_ASSIGN_OR_RETURN(const Impl impl, OnDevice(pool, count, memory.device, channel_scales));
  return Pages(impl);
}

absl::StatusOr<int64_t> Pages::SketchBytes(const PageSpec& spec) {
  WINNOW_ASSIGN_OR_RETURN(const Geometry g, MakeGeometry(spec));
  return g.representation_page_bytes() / g.kv_heads;
}

absl::StatusOr<Pages> Pages::View(const PageArrays& arrays,
                                  const std::optional<Array>& channel_scales) {
  WINNOW_ASSIGN_OR_RETURN(const PageSpec spec, SpecOf(arrays));
  WINNOW_ASSIGN_OR_RETURN(const Geometry g, MakeGeometry(spec));
  const int device = arrays.keys.device;
  const int64_t count = arrays.keys.shape[0];
  const DType stored = g.fp8 ? DType::kUInt8 : g.dtype;

  PagePool pool = {g};
  WINNOW_ASSIGN_OR_RETURN(pool.kv.keys,
                          TokenArray(arrays.keys, {"keys", device, stored, arrays.keys.shape}));
  WINNOW_ASSIGN_OR_RETURN(
      pool.kv.values, TokenArray(arrays.values, {"values", device, stored, arrays.values.shape}));
  if (g.value_in_key) pool.kv.values = pool.kv.keys;
  if (g.fp8) {
    WINNOW_ASSIGN_OR_RETURN(pool.kv.scales,
                            TokenArray(*arrays.fp8_scales,
                                       {"fp8_scales",
                                        device,
                                        DType::kFloat32,
                                        {count, g.kv_heads, g.page_tokens, g.token_rows()},
                                        "[pages, kv_heads, page_tokens, rows of a token]"},
                                       sizeof(float)));
  }
  WINNOW_ASSIGN_OR_RETURN(const Array::Sizes strides,
                          RowStrides(arrays.sketches,
                                     {"sketches",
                                      device,
                                      DType::kUInt8,
                                      {count, g.kv_heads, *SketchBytes(spec)},
                                      "[pages, kv_heads, sketch bytes]"},
                                     16));
  pool.representations = {static_cast<Address>(arrays.sketches.data), strides[0], strides[1],
                          g.unit_bytes()};
  WINNOW_ASSIGN_OR_RETURN(const Impl impl, OnDevice(pool, count, device, channel_scales));
  return Pages(impl);
}

absl::Status Copy(const Pages& pages, const Array& source, const Array& target, void* stream) {
  const Pages::Impl& own = pages.impl();
  const int device = own.remote != nullptr ? source.device : own.device;
  WINNOW_RETURN_IF_ERROR(
      CheckRowMajor(source, {"source", device, DType::kInt32, {kAny}, "[pages]"}));
  WINNOW_RETURN_IF_ERROR(
      CheckRowMajor(target, {"target", device, DType::kInt32, source.shape, "source's"}));
  WINNOW_RETURN_IF_ERROR(CheckRange("the length of source", source.shape[0], 0, own.count));
  const PageCopies copies = {own.pool, own.count, static_cast<const int*>(source.data),
                             static_cast<const int*>(target.data),
                             static_cast<int>(source.shape[0])};
  if (own.remote != nullptr) return remote::Copy(*own.remote, copies, device, stream);
  return own.kernels->Copy(copies, stream);
}

}  // namespace winnow::paged
