#pragma once

#include <vector>

#include "server/engine/batch.h"
#include "server/engine/launch.h"

namespace winnow {

// The half of a request that stores keys and values.
class Writer {
 public:
  // Some consecutive rows of the request's k and v.
  struct NewRows {
    int64_t begin = 0;
    int64_t end = 0;
    const std::byte* k = nullptr;
    const std::byte* v = nullptr;
  };

  // Validates all but the tensors' data, and sets each item's length to what it will be. Changes no
  // sequence.
  static absl::StatusOr<Writer> Create(Batch& batch, const InputTensor& k,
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

  // As Job::Stage, for these rows. All the earlier ones must have been staged.
  bool Stage(Launch& launch, const NewRows& rows, const Region& region);

  int64_t k_bytes() const { return int64_t{g().kv_heads} * g().key_bytes(); }  // Of a row.
  int64_t v_bytes() const { return int64_t{g().kv_heads} * g().separate_value_bytes(); }

 private:
  // What is left to stage of an item that is not a repeat.
  struct Write {
    int item;
    Range tokens;
  };

  explicit Writer(const Batch& batch) : batch_(&batch) {}

  const Geometry& g() const { return batch_->geometry(); }
  // Returns whether they are all staged.
  bool StageChanges(Launch& launch);
  // Returns where the device will find as many of the rows from `first` on as there is room for.
  NewRows Upload(Launch& launch, const NewRows& rows, int64_t first, const Region& region) const;

  const Batch* batch_;
  std::vector<Write> writes_;
  PendingChanges changes_;
  size_t staged_writes_ = 0;
  size_t staged_copies_ = 0;
  size_t staged_entries_ = 0;
};

}  // namespace winnow
