#include "server/engine/writer.h"

#include <algorithm>

namespace winnow {
namespace {

absl::Status CheckTensors(const Batch& batch, const InputTensor& k,
                          const std::optional<InputTensor>& v) {
  const Geometry& g = batch.geometry();
  WINNOW_RETURN_IF_ERROR(CheckDType(k, "k", g.dtype));
  WINNOW_RETURN_IF_ERROR(
      CheckShape(k, "k", {batch.tokens, g.kv_heads, g.head_dim}, "[tokens, kv_heads, head_dim]"));
  if (g.value_in_key) {
    return v ? Invalid("v is given, and must not be: this cache has value_in_key")
             : absl::OkStatus();
  }
  if (!v) return Invalid("v is missing, and is needed without value_in_key");
  WINNOW_RETURN_IF_ERROR(CheckDType(*v, "v", g.dtype));
  return CheckShape(*v, "v", {batch.tokens, g.kv_heads, g.value_dim},
                    "[tokens, kv_heads, value_dim]");
}

// False for a repeat of the layer's latest write.
absl::StatusOr<bool> IsNewWrite(const Batch::Item& item) {
  const BatchRequest::Item& request = *item.request;
  const SequenceState::Change& latest = item.sequence->changes[request.layer];
  if (item.sequence->read_only) return Unready("its sequence is read-only");
  if (request.serial == 0) return Invalid("serial is 0, and must be above 0");
  if (request.serial == latest.serial && request.position == latest.written.begin &&
      item.tokens == latest.written.size()) {
    return false;
  }
  if (request.position != item.length) {
    return Unready("position is %d, and must be the length of layer %d, which is %d",
                   request.position, request.layer, item.length);
  }
  if (request.serial <= latest.serial) {
    return Unready("serial is %d, and must be above the latest of layer %d, which is %d",
                   request.serial, request.layer, latest.serial);
  }
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the layer's new length", item.length + item.tokens, 0, kMaxTokens));
  return true;
}

}  // namespace

absl::StatusOr<Writer> Writer::Create(Batch& batch, const InputTensor& k,
                                      const std::optional<InputTensor>& v) {
  WINNOW_RETURN_IF_ERROR(CheckTensors(batch, k, v));
  Writer writer(batch);
  WINNOW_RETURN_IF_ERROR(CheckItems(batch.size(), [&](int i) -> absl::Status {
    Batch::Item& item = batch.items[i];
    if (item.tokens == 0) return absl::OkStatus();
    WINNOW_ASSIGN_OR_RETURN(const bool is_new, IsNewWrite(item));
    if (is_new) {
      const Range tokens = {item.length, item.length + item.tokens};
      writer.writes_.push_back({i, tokens});
      item.length = tokens.end;
    }
    return absl::OkStatus();
  }));
  return writer;
}

absl::Status Writer::TakePages() {
  std::vector<Layer::Reservation> reservations;
  reservations.reserve(writes_.size());
  for (const Write& write : writes_) {
    const Batch::Item& item = batch_->items[write.item];
    auto reservation = item.layer->Reserve(batch_->layout(), batch_->cache->memory,
                                           item.sequence->spares[item.request->layer], item.tokens);
    if (!reservation.ok()) {
      reservations.clear();
      return PoolIsFull(*batch_->cache, write.item,
                        absl::StrFormat("this request's %d tokens", batch_->tokens));
    }
    reservations.push_back(*std::move(reservation));
  }
  for (size_t i = 0; i < writes_.size(); ++i) {
    batch_->items[writes_[i].item].layer->Commit(std::move(reservations[i]), changes_);
  }
  return absl::OkStatus();
}

void Writer::Record() const {
  for (const Write& write : writes_) {
    const Batch::Item& item = batch_->items[write.item];
    const uint64_t serial = item.request->serial;
    item.sequence->changes[item.request->layer] = {serial,
                                                   {item.length - item.tokens, item.length}};
    item.sequence->serial = std::max(item.sequence->serial, serial);
    ++item.sequence->version;
  }
}

void Writer::Undo() const {
  for (const Write& write : writes_) {
    const Batch::Item& item = batch_->items[write.item];
    item.layer->Truncate(batch_->layout(), item.length - item.tokens,
                         item.sequence->spares[item.request->layer]);
  }
}

bool Writer::StageChanges(Launch& launch) {
  for (; staged_copies_ < changes_.copies.size(); ++staged_copies_) {
    if (!launch.Fits({})) return false;
    const PendingCopy& copy = changes_.copies[staged_copies_];
    launch.copies.push_back({copy.from.address(), copy.to, copy.bytes});
  }
  while (staged_entries_ < changes_.entries.size()) {
    auto& [table, left] = changes_.entries[staged_entries_];
    const int64_t count = std::min<int64_t>(left.size(), launch.input_room(sizeof(int)));
    if (count == 0 || !launch.Fits({})) return false;
    const auto numbers = launch.Input<int>(count);
    launch.copies.push_back({reinterpret_cast<Address>(numbers.device),
                             reinterpret_cast<Address>(table->array() + left.begin),
                             count * int64_t{sizeof(int)}});
    for (int& number : numbers.host) number = (*table)[left.begin++].number();
    if (left.size() == 0) ++staged_entries_;
  }
  return true;
}

bool Writer::Stage(Launch& launch, const NewRows& rows, const Region& region) {
  if (!StageChanges(launch)) return false;
  NewRows uploaded;
  for (; staged_writes_ < writes_.size(); ++staged_writes_) {
    Range& left = writes_[staged_writes_].tokens;
    const Batch::Item& item = batch_->items[writes_[staged_writes_].item];
    const int64_t row = item.first_row + item.tokens - left.size();
    if (row >= rows.end) break;
    LayerScales& scales = batch_->ScalesOf(item);
    const bool sketches = g().UnitsCompletedBy(left).size() > 0;
    if (!launch.Fits({.inputs = sketches ? scales.input_bytes() : 0})) return false;
    const ChannelScales channel_scales =
        sketches ? scales.StageForWrite(*item.layer, left.begin, launch) : ChannelScales{};
    if (row >= uploaded.end) uploaded = Upload(launch, rows, row, region);
    if (row >= uploaded.end) return false;

    Descriptor descriptor = item.layer->Describe(batch_->layout(), batch_->cache->memory);
    descriptor.first_row = static_cast<int>(row - uploaded.begin);
    descriptor.tokens = static_cast<int>(std::min<int64_t>(left.size(), uploaded.end - row));
    descriptor.position = left.begin;
    launch.writes.push_back({descriptor,
                             {.k = Rows::Packed(uploaded.k, g().kv_heads, g().key_bytes()),
                              .v = Rows::Packed(uploaded.v, g().kv_heads, g().value_bytes()),
                              .channel_scales = channel_scales}});
    left.begin += descriptor.tokens;
    // A launch writes to a sequence once. Its kernel would do two writes side by side.
    if (left.size() > 0) return uploaded.end == rows.end;
  }
  return true;
}

Writer::NewRows Writer::Upload(Launch& launch, const NewRows& rows, int64_t first,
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
