#include "server/engine/attention/row_writer.h"

#include <algorithm>

#include "server/engine/requests/check.h"

namespace winnow {
namespace {

absl::Status CheckTensors(const Batch& batch, const InputTensor& k,
                          const std::optional<InputTensor>& v) {
  const Geometry& g = batch.geometry();
  WINNOW_RETURN_IF_ERROR(CheckDType(k, "k", g.dtype));
  WINNOW_RETURN_IF_ERROR(
      CheckShape(k, "k", {batch.tokens, g.kv_heads, g.head_dim}, "[tokens, kv_heads, head_dim]"));
  if (g.value_in_key) {
    return v ? Invalid("v is given, and must not be with value_in_key") : absl::OkStatus();
  }
  if (!v) return Invalid("v is missing, and is needed without value_in_key");
  WINNOW_RETURN_IF_ERROR(CheckDType(*v, "v", g.dtype));
  return CheckShape(*v, "v", {batch.tokens, g.kv_heads, g.value_dim},
                    "[tokens, kv_heads, value_dim]");
}

}  // namespace

absl::StatusOr<RowWriter> RowWriter::Create(const Batch& batch, const InputTensor& k,
                                            const std::optional<InputTensor>& v) {
  WINNOW_RETURN_IF_ERROR(CheckTensors(batch, k, v));
  return RowWriter(batch);
}

absl::StatusOr<RowWriter::NewRows> RowWriter::AllRows(const InputTensor& k,
                                                      const std::optional<InputTensor>& v,
                                                      const Region& region) {
  NewRows rows = {.end = k.shape[0]};
  WINNOW_ASSIGN_OR_RETURN(rows.k, Locate(k, "k", region));
  if (v) {
    WINNOW_ASSIGN_OR_RETURN(rows.v, Locate(*v, "v", region));
  }
  return rows;
}

bool RowWriter::Stage(Launch& launch, const NewRows& rows, const Region& region) {
  NewRows uploaded;
  for (; staged_ < writes_.size(); ++staged_) {
    Range& left = writes_[staged_].left;
    const Batch::Item& item = *writes_[staged_].item;
    const int64_t row = item.first_row + item.tokens - left.size();
    if (row >= rows.end) break;
    if (!launch.Fits({})) return false;
    const std::optional<ChannelScales> scales =
        g().UnitsCompletedBy(left).size() > 0 ? batch_->ScalesForWrite(item, left.begin, launch)
                                              : ChannelScales{};
    if (!scales) return false;
    if (row >= uploaded.end) uploaded = Upload(launch, rows, row, region);
    if (row >= uploaded.end) return false;

    Descriptor descriptor = batch_->Describe(item);
    descriptor.first_row = static_cast<int>(row - uploaded.begin);
    descriptor.tokens = static_cast<int>(std::min<int64_t>(left.size(), uploaded.end - row));
    descriptor.position = left.begin;
    launch.writes.push_back({descriptor,
                             {.k = Rows::Packed(uploaded.k, g().kv_heads, g().key_bytes()),
                              .v = Rows::Packed(uploaded.v, g().kv_heads, g().value_bytes()),
                              .channel_scales = *scales}});
    left.begin += descriptor.tokens;
    // A launch writes to a sequence once. Its kernel would do two writes side by side.
    if (left.size() > 0) return uploaded.end == rows.end;
  }
  return true;
}

RowWriter::NewRows RowWriter::Upload(Launch& launch, const NewRows& rows, int64_t first,
                                     const Region& region) const {
  const int64_t count = std::min(rows.end - first, launch.input_room(k_bytes() + v_bytes()));
  const auto upload = [&](const std::byte* data, int64_t row_bytes) {
    const int64_t bytes = count * row_bytes;
    return bytes == 0 ? nullptr
                      : launch.Input(data + (first - rows.begin) * row_bytes, bytes, region);
  };
  return {first, first + count, upload(rows.k, k_bytes()), upload(rows.v, v_bytes())};
}

}  // namespace winnow
