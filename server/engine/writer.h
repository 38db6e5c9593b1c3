#pragma once

#include <vector>

#include "server/engine/batch.h"
#include "server/engine/launch.h"

namespace winnow {

// The half of a request that stores keys and values.
class Writer {
 public:
  // Validates the writes, and sets each item's length to what it will be. Changes no sequence.
  static absl::StatusOr<Writer> Create(Batch& batch, const v1::Tensor& k, const v1::Tensor* v);

  // Takes the pages for all the items, or for none.
  absl::Status Commit(Arena& arena);

  // As Job::Stage.
  bool Stage(Launch& launch);

 private:
  // What is left to stage of an item that is not a repeat.
  struct Write {
    int item;
    Range tokens;
    Range units;
  };

  Writer(const Batch& batch, const v1::Tensor& k, const v1::Tensor* v)
      : batch_(&batch), k_(&k), v_(v) {}

  bool StageWrite(Write& write, Launch& launch) const;

  const Batch* batch_;
  const v1::Tensor* k_;
  const v1::Tensor* v_;
  std::vector<Write> writes_;
  std::vector<PendingCopy> copies_;
  size_t staged_writes_ = 0;
  size_t staged_copies_ = 0;
};

}  // namespace winnow
