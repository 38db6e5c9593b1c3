#pragma once

#include <vector>

#include "server/engine/attention/row_writer.h"
#include "server/engine/sequences/sequence_batch.h"

namespace winnow {

// The half of a request that adds keys and values to sequences.
class SequenceWriter {
 public:
  // Validates all but the tensors' data, and sets each item's length to what it will be. Changes no
  // sequence.
  static absl::StatusOr<SequenceWriter> Create(SequenceBatch& batch, const InputTensor& k,
                                               const std::optional<InputTensor>& v);

  // Lengthens the items' layers: all of them, or none.
  absl::Status TakePages();
  // Tells the sequences of the writes, so that they know a repeat.
  void Record() const;

  // As in Job. The layers can be shortened again once their new tables are on the device.
  bool undoable() const {
    return staged_copies_ == changes_.copies.size() && staged_entries_ == changes_.entries.size();
  }
  void Undo() const;

  // These are as in RowWriter.
  bool Stage(Launch& launch, const RowWriter::NewRows& rows, const Region& region) {
    return StageChanges(launch) && rows_.Stage(launch, rows, region);
  }
  int64_t k_bytes() const { return rows_.k_bytes(); }
  int64_t v_bytes() const { return rows_.v_bytes(); }

 private:
  SequenceWriter(const SequenceBatch& batch, RowWriter rows)
      : batch_(&batch), rows_(std::move(rows)) {}

  // Returns whether they are all staged.
  bool StageChanges(Launch& launch);

  const SequenceBatch* batch_;
  RowWriter rows_;
  std::vector<int> writes_;  // The items that are no repeats.
  PendingChanges changes_;
  size_t staged_copies_ = 0;
  size_t staged_entries_ = 0;
};

}  // namespace winnow
