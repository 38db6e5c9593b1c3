#include "server/engine/writer.h"

#include <algorithm>

namespace winnow {
namespace {

absl::Status CheckTensors(const Batch& batch, const v1::Tensor& k, const v1::Tensor* v) {
  const Geometry& g = batch.geometry();
  WINNOW_RETURN_IF_ERROR(CheckDType(k, "k", g.dtype));
  WINNOW_RETURN_IF_ERROR(
      CheckShape(k, "k", {batch.tokens, g.kv_heads, g.head_dim}, "[tokens, kv_heads, head_dim]"));
  if (g.value_in_key) {
    return v == nullptr ? absl::OkStatus()
                        : Invalid("v is given, and must not be: this cache has value_in_key");
  }
  if (v == nullptr) return Invalid("v is missing, and is needed without value_in_key");
  WINNOW_RETURN_IF_ERROR(CheckDType(*v, "v", g.dtype));
  return CheckShape(*v, "v", {batch.tokens, g.kv_heads, g.value_dim},
                    "[tokens, kv_heads, value_dim]");
}

// False for a repeat of the layer's latest write.
absl::StatusOr<bool> IsNewWrite(const Batch::Item& item) {
  const v1::Item& request = *item.request;
  const Sequence::Change& latest = item.sequence->changes[request.layer()];
  if (request.serial() == 0) return Invalid("serial is 0, and must be above 0");
  if (request.serial() == latest.serial && request.position() == latest.written.begin &&
      item.tokens == latest.written.size()) {
    return false;
  }
  if (request.position() != item.length) {
    return Unready("position is %d, and must be the length of layer %d, which is %d",
                   request.position(), request.layer(), item.length);
  }
  if (request.serial() <= latest.serial) {
    return Unready("serial is %d, and must be above the latest of layer %d, which is %d",
                   request.serial(), request.layer(), latest.serial);
  }
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the layer's new length", item.length + item.tokens, 0, Layer::kMaxTokens));
  return true;
}

}  // namespace

absl::StatusOr<Writer> Writer::Create(Batch& batch, const v1::Tensor& k, const v1::Tensor* v) {
  WINNOW_RETURN_IF_ERROR(CheckTensors(batch, k, v));
  Writer writer(batch);
  WINNOW_RETURN_IF_ERROR(CheckItems(batch.size(), [&](int i) -> absl::Status {
    Batch::Item& item = batch.items[i];
    if (item.tokens == 0) return absl::OkStatus();
    WINNOW_ASSIGN_OR_RETURN(const bool is_new, IsNewWrite(item));
    if (is_new) {
      const Range tokens = {item.length, item.length + item.tokens};
      writer.writes_.push_back({i, tokens, batch.layout().UnitsCompletedBy(tokens)});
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
    auto reservation =
        item.layer->Reserve(batch_->layout(), batch_->cache->memory,
                            item.sequence->spares[item.request->layer()], item.tokens);
    if (!reservation.ok()) {
      reservations.clear();
      return PoolIsFull(*batch_->cache, write.item,
                        absl::StrFormat("this request's %d tokens", batch_->tokens));
    }
    reservations.push_back(*std::move(reservation));
  }
  for (size_t i = 0; i < writes_.size(); ++i) {
    batch_->items[writes_[i].item].layer->Commit(std::move(reservations[i]), copies_);
  }
  return absl::OkStatus();
}

void Writer::Record() const {
  for (const Write& write : writes_) {
    const Batch::Item& item = batch_->items[write.item];
    const uint64_t serial = item.request->serial();
    item.sequence->changes[item.request->layer()] = {serial,
                                                     {item.length - item.tokens, item.length}};
    item.sequence->serial = std::max(item.sequence->serial, serial);
  }
}

bool Writer::Stage(Launch& launch, const Rows& rows, const Region& region) {
  for (; staged_copies_ < copies_.size(); ++staged_copies_) {
    if (!launch.Fits({})) return false;
    const PendingCopy& copy = copies_[staged_copies_];
    launch.copies.push_back({copy.from.address(), copy.to, copy.bytes});
  }

  Rows uploaded;
  while (staged_writes_ < writes_.size()) {
    Write& write = writes_[staged_writes_];
    if (!StageUnits(write, launch)) return false;
    if (write.tokens.size() == 0) {
      ++staged_writes_;
      continue;
    }
    const Batch::Item& item = batch_->items[write.item];
    const int64_t row = item.first_row + item.tokens - write.tokens.size();
    if (row >= rows.end) break;
    if (!launch.Fits({})) return false;
    if (row >= uploaded.end) uploaded = Upload(launch, rows, row, region);
    if (row >= uploaded.end) return false;

    const Range run = g().FirstRun(write.tokens, uploaded.end - row);
    const int block = run.begin / g().block_size;
    const int64_t skipped = row - uploaded.begin;
    launch.appends.push_back({.page = item.layer->kv()[block],
                              .table_entry = item.layer->kv().array() + block,
                              .k = const_cast<Address>(uploaded.k) + skipped * k_bytes(),
                              .v = const_cast<Address>(uploaded.v) + skipped * v_bytes(),
                              .tokens = run});
    write.tokens.begin = run.end;
  }
  return true;
}

// A unit follows its last token at once, while its keys are still in the device's cache.
bool Writer::StageUnits(Write& write, Launch& launch) const {
  const Layer& layer = *batch_->items[write.item].layer;
  const PageTable& pages = layer.representations();
  for (int& unit = write.units.begin; (unit + 1) * g().unit_tokens() <= write.tokens.begin;
       ++unit) {
    if (!launch.Fits({})) return false;
    const int span = unit / g().span_units();
    launch.units.push_back({layer.kv().array(), pages[span], pages.array() + span, unit});
  }
  return true;
}

Writer::Rows Writer::Upload(Launch& launch, const Rows& rows, int64_t first,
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
