#include "server/engine/sequences/sequence_writer.h"

#include <algorithm>

namespace winnow {
namespace {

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

absl::StatusOr<SequenceWriter> SequenceWriter::Create(SequenceBatch& batch, const InputTensor& k,
                                                      const std::optional<InputTensor>& v) {
  WINNOW_ASSIGN_OR_RETURN(RowWriter rows, RowWriter::Create(batch, k, v));
  SequenceWriter writer(batch, std::move(rows));
  WINNOW_RETURN_IF_ERROR(CheckItems(batch.size(), [&](int i) -> absl::Status {
    Batch::Item& item = batch.items[i];
    if (item.tokens == 0) return absl::OkStatus();
    WINNOW_ASSIGN_OR_RETURN(const bool is_new, IsNewWrite(item));
    if (is_new) {
      item.length += item.tokens;
      writer.writes_.push_back(i);
      writer.rows_.Add(item);
    }
    return absl::OkStatus();
  }));
  return writer;
}

absl::Status SequenceWriter::TakePages() {
  std::vector<Layer::Reservation> reservations;
  reservations.reserve(writes_.size());
  for (const int index : writes_) {
    const Batch::Item& item = batch_->items[index];
    auto reservation =
        item.layer->Reserve(batch_->layout(), batch_->cache->memory,
                            item.sequence->reserved_pages[item.request->layer], item.tokens);
    if (!reservation.ok()) {
      reservations.clear();
      return PoolIsFull(*batch_->cache, index,
                        absl::StrFormat("this request's %d tokens", batch_->tokens));
    }
    reservations.push_back(*std::move(reservation));
  }
  for (size_t i = 0; i < writes_.size(); ++i) {
    batch_->items[writes_[i]].layer->Commit(std::move(reservations[i]), changes_);
  }
  return absl::OkStatus();
}

void SequenceWriter::Record() const {
  for (const int index : writes_) {
    const Batch::Item& item = batch_->items[index];
    const uint64_t serial = item.request->serial;
    item.sequence->changes[item.request->layer] = {serial,
                                                   {item.length - item.tokens, item.length}};
    item.sequence->serial = std::max(item.sequence->serial, serial);
    ++item.sequence->version;
  }
}

void SequenceWriter::Undo() const {
  for (const int index : writes_) {
    const Batch::Item& item = batch_->items[index];
    item.layer->Truncate(batch_->layout(), item.length - item.tokens,
                         item.sequence->reserved_pages[item.request->layer]);
  }
}

bool SequenceWriter::StageChanges(Launch& launch) {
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

}  // namespace winnow
