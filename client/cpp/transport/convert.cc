#include "transport/convert.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "winnow/status_macros.h"
#include "winnow/wire.h"

namespace winnow::client {
namespace {

// Calls `take(data, bytes)` for each contiguous run of the elements, in row-major order.
template <typename Take>
void ForEachRun(const TensorView& view, const Take& take) {
  size_t depth = view.shape.size();
  int64_t run = 1;
  while (depth > 0 &&
         (view.strides.empty() || view.strides[depth - 1] == run || view.shape[depth - 1] == 1)) {
    run *= view.shape[--depth];
  }
  const int64_t size = SizeOf(view.dtype);
  const auto visit = [&](const auto& self, const char* from, size_t dimension) -> void {
    if (dimension == depth) return take(from, run * size);
    for (int64_t i = 0; i < view.shape[dimension]; ++i) {
      self(self, from + i * view.strides[dimension] * size, dimension + 1);
    }
  };
  visit(visit, static_cast<const char*>(view.data), 0);
}

}  // namespace

void Gather(const TensorView& view, char* to) {
  ForEachRun(view, [&](const char* from, int64_t bytes) { to = std::copy_n(from, bytes, to); });
}

void Gather(const TensorView& view, int64_t bytes, std::string& to) {
  to.reserve(bytes);
  ForEachRun(view, [&](const char* from, int64_t run) { to.append(from, run); });
}

TensorView SliceRows(TensorView view, int64_t first, int64_t count) {
  const int64_t stride =
      view.strides.empty() ? Product(std::span(view.shape).subspan(1)) : view.strides[0];
  view.data = static_cast<const char*>(view.data) + first * stride * SizeOf(view.dtype);
  view.shape[0] = count;
  return view;
}

absl::StatusOr<int64_t> Describe(const TensorView& view, const std::string& field,
                                 v1::Tensor& out) {
  out.set_dtype(static_cast<v1::DType>(view.dtype));
  out.mutable_shape()->Assign(view.shape.begin(), view.shape.end());
  WINNOW_ASSIGN_OR_RETURN(const int64_t bytes, wire::ExpectedBytes(out, field));
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    return absl::InvalidArgumentError(absl::StrFormat("%s has %d strides, and must have none or %d",
                                                      field, view.strides.size(),
                                                      view.shape.size()));
  }
  if (view.handle != nullptr) {
    out.set_handle(*view.handle);
    if (view.strides.empty()) return 0;
    return absl::InvalidArgumentError(field + " has a handle, and so must have no strides");
  }
  if (bytes == 0 || view.data != nullptr) return bytes;
  return absl::InvalidArgumentError(field + " has elements, but null data");
}

absl::Status Encode(const TensorView& view, const std::string& field, v1::Tensor& out) {
  WINNOW_ASSIGN_OR_RETURN(const int64_t bytes, Describe(view, field, out));
  if (bytes > 0) Gather(view, bytes, *out.mutable_data());
  return absl::OkStatus();
}

absl::Status Encode(const Selection& selection, v1::Selection& out) {
  const std::array sizes = {selection.budget.has_value(), selection.ratio.has_value(),
                            selection.dense, selection.prefill_mass.has_value()};
  if (std::ranges::count(sizes, true) > 1) {
    return absl::InvalidArgumentError(
        "a selection takes only one of budget, ratio and dense, or else prefill_mass");
  }
  if (selection.prefill_mass) out.set_prefill_mass(*selection.prefill_mass);
  if (selection.budget) out.set_budget(*selection.budget);
  if (selection.ratio) out.set_ratio(*selection.ratio);
  if (selection.dense) out.set_dense(true);
  if (selection.sinks) out.set_sinks(*selection.sinks);
  if (selection.recent) out.set_recent(*selection.recent);
  if (selection.mass) out.set_mass(*selection.mass);
  if (selection.method) out.set_method(static_cast<v1::Method>(*selection.method));
  out.set_shared(selection.shared);
  return absl::OkStatus();
}

absl::Status Encode(const AttentionOptions& options, v1::AttentionOptions& out) {
  if (options.blocks && options.tokens) {
    return absl::InvalidArgumentError("blocks and tokens cannot both name what to read");
  }
  if (options.selection)
    WINNOW_RETURN_IF_ERROR(Encode(*options.selection, *out.mutable_selection()));
  if (options.scale) out.set_scale(*options.scale);
  if (options.soft_cap) out.set_soft_cap(*options.soft_cap);
  if (options.sink_logits) {
    WINNOW_RETURN_IF_ERROR(Encode(*options.sink_logits, "sink_logits", *out.mutable_sink_logits()));
  }
  if (options.blocks)
    WINNOW_RETURN_IF_ERROR(Encode(*options.blocks, "blocks", *out.mutable_blocks()));
  if (options.tokens)
    WINNOW_RETURN_IF_ERROR(Encode(*options.tokens, "tokens", *out.mutable_tokens()));
  out.set_non_causal(!options.causal);
  out.set_return_blocks(options.return_blocks);
  out.set_return_mass(options.return_mass);
  out.set_return_tokens(options.return_tokens);
  return absl::OkStatus();
}

void Encode(const CacheSpec& spec, v1::CacheSpec& out) {
  out.set_layers(spec.layers);
  out.set_kv_heads(spec.kv_heads);
  out.set_head_dim(spec.head_dim);
  out.set_dtype(static_cast<v1::DType>(spec.dtype));
  out.set_representation(static_cast<v1::Representation>(spec.representation));
  out.set_value_in_key(spec.value_in_key);
  out.set_fp8(spec.fp8);
  out.set_host(spec.host);
  if (spec.hot_tokens) out.set_hot_tokens(*spec.hot_tokens);
  if (spec.value_dim) out.set_value_dim(*spec.value_dim);
  if (spec.block_size) out.set_block_size(*spec.block_size);
  if (spec.window) out.set_window(*spec.window);
  if (spec.rollback) out.set_rollback(*spec.rollback);
  if (!spec.channel_scales) return;
  v1::Tensor& scales = *out.mutable_channel_scales();
  scales.set_dtype(static_cast<v1::DType>(spec.channel_scales->dtype));
  scales.mutable_shape()->Assign(spec.channel_scales->shape.begin(),
                                 spec.channel_scales->shape.end());
  scales.set_data(spec.channel_scales->bytes);
}

Tensor Take(v1::Tensor& tensor) {
  return {.dtype = static_cast<DType>(tensor.dtype()),
          .shape = {tensor.shape().begin(), tensor.shape().end()},
          .bytes = std::move(*tensor.mutable_data())};
}

std::optional<Tensor> TakeIfSet(v1::Tensor& tensor) {
  if (tensor.dtype() == v1::D_TYPE_UNSPECIFIED) return std::nullopt;
  return Take(tensor);
}

AttentionResult Take(v1::AttentionResult& result) {
  return {.output = Take(*result.mutable_output()),
          .lse = Take(*result.mutable_lse()),
          .blocks = TakeIfSet(*result.mutable_blocks()),
          .bytes_read = result.bytes_read(),
          .dense_bytes = result.dense_bytes(),
          .compute_seconds = result.compute_seconds(),
          .mass = TakeIfSet(*result.mutable_mass()),
          .bytes_fetched = result.bytes_fetched(),
          .tokens = TakeIfSet(*result.mutable_tokens()),
          .weights = TakeIfSet(*result.mutable_weights())};
}

absl::Status Unpack(const v1::Tensor& tensor, absl::string_view field, std::span<std::byte> to) {
  if (tensor.data().size() != to.size()) {
    return absl::DataLossError(absl::StrFormat("the server's %s has %d bytes, and must have %d",
                                               field, tensor.data().size(), to.size()));
  }
  tensor.data().copy(reinterpret_cast<char*>(to.data()), to.size());
  return absl::OkStatus();
}

CacheInfo Decode(const v1::Cache& cache) {
  const v1::CacheSpec& in = cache.spec();
  CacheSpec spec = {.layers = in.layers(),
                    .kv_heads = in.kv_heads(),
                    .head_dim = in.head_dim(),
                    .dtype = static_cast<DType>(in.dtype()),
                    .value_dim = in.value_dim(),
                    .block_size = in.block_size(),
                    .representation = static_cast<CacheSpec::Representation>(in.representation()),
                    .value_in_key = in.value_in_key(),
                    .fp8 = in.fp8(),
                    .host = in.host()};
  if (in.host()) spec.hot_tokens = in.hot_tokens();
  v1::Tensor scales = in.channel_scales();
  spec.channel_scales = TakeIfSet(scales);
  if (in.has_window()) {
    spec.window = in.window();
    spec.rollback = in.rollback();
  }
  return {cache.name(), spec, cache.sequences(), cache.bytes_per_token(),
          cache.host_bytes_per_token()};
}

}  // namespace winnow::client
