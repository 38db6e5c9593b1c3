#include "server/engine/writer.h"

#include <algorithm>

#include "winnow/status.h"

namespace winnow {
namespace {

absl::Status CheckTensors(const Batch& batch, const v1::Tensor& k, const v1::Tensor* v) {
  const Geometry& g = batch.geometry();
  WINNOW_RETURN_IF_ERROR(CheckTensor(k, "k", g.dtype));
  WINNOW_RETURN_IF_ERROR(
      CheckShape(k, "k", {batch.tokens, g.kv_heads, g.head_dim}, "[tokens, kv_heads, head_dim]"));
  if (g.value_in_key) {
    return v == nullptr ? absl::OkStatus()
                        : Invalid("v is given, and must not be: this cache has value_in_key");
  }
  if (v == nullptr) return Invalid("v is missing, and is needed without value_in_key");
  WINNOW_RETURN_IF_ERROR(CheckTensor(*v, "v", g.dtype));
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
  Writer writer(batch, k, v);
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

absl::Status Writer::Commit(Arena& arena) {
  const int64_t free_bytes = arena.free_bytes();
  std::vector<Layer::Reservation> reservations;
  reservations.reserve(writes_.size());
  for (const Write& write : writes_) {
    const Batch::Item& item = batch_->items[write.item];
    auto reservation = item.layer->Reserve(batch_->layout(), arena, item.tokens);
    if (!reservation.ok()) {
      return WithItemsAtFault(
          absl::ResourceExhaustedError(absl::StrFormat(
              "item %d: the pool is full: the pages for this request's %d tokens do not fit in "
              "the %d bytes that are free of %d (--memory)",
              write.item, batch_->tokens, free_bytes, arena.total_bytes())),
          {write.item});
    }
    reservations.push_back(*std::move(reservation));
  }
  for (size_t i = 0; i < writes_.size(); ++i) {
    const Batch::Item& item = batch_->items[writes_[i].item];
    item.layer->Commit(std::move(reservations[i]), copies_);
    const uint64_t serial = item.request->serial();
    item.sequence->changes[item.request->layer()] = {serial, writes_[i].tokens};
    item.sequence->serial = std::max(item.sequence->serial, serial);
  }
  return absl::OkStatus();
}

bool Writer::Stage(Launch& launch) {
  for (; staged_copies_ < copies_.size(); ++staged_copies_) {
    if (!launch.Fits({})) return false;
    const PendingCopy& copy = copies_[staged_copies_];
    launch.copies.push_back({copy.from.address(), copy.to, copy.bytes});
  }
  for (; staged_writes_ < writes_.size(); ++staged_writes_) {
    if (!StageWrite(writes_[staged_writes_], launch)) return false;
  }
  return true;
}

bool Writer::StageWrite(Write& write, Launch& launch) const {
  const Geometry& g = batch_->geometry();
  const Batch::Item& item = batch_->items[write.item];
  const PageTable& kv = item.layer->kv();
  const PageTable& representations = item.layer->representations();
  const int64_t k_bytes = int64_t{g.kv_heads} * g.key_bytes();
  const int64_t v_bytes = int64_t{g.kv_heads} * g.separate_value_bytes();

  while (true) {
    // A unit follows its last token at once, while its keys are still in the device's cache.
    for (int& unit = write.units.begin; (unit + 1) * g.unit_tokens() <= write.tokens.begin;
         ++unit) {
      if (!launch.Fits({})) return false;
      const int span = unit / g.span_units();
      launch.units.push_back(
          {kv.array(), representations[span], representations.array() + span, unit});
    }
    if (write.tokens.size() == 0) return true;
    if (!launch.Fits({.inputs = k_bytes + v_bytes})) return false;

    const Range run = g.FirstRun(write.tokens, launch.input_room(k_bytes + v_bytes));
    const int block = run.begin / g.block_size;
    const int64_t row = item.first_row + item.tokens - write.tokens.size();
    launch.appends.push_back(
        {.page = kv[block],
         .table_entry = kv.array() + block,
         .k = launch.Input(k_->data().data() + row * k_bytes, run.size() * k_bytes),
         .v = v_ == nullptr ? nullptr
                            : launch.Input(v_->data().data() + row * v_bytes, run.size() * v_bytes),
         .tokens = run});
    write.tokens.begin = run.end;
  }
}

}  // namespace winnow
