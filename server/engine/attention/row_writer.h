#pragma once

#include <vector>

#include "server/engine/attention/batch.h"

namespace winnow {

// Brings the rows of a request's k and v to pages that the device's tables already name.
class RowWriter {
 public:
  // Some consecutive rows of k and v.
  struct NewRows {
    int64_t begin = 0;
    int64_t end = 0;
    const std::byte* k = nullptr;
    const std::byte* v = nullptr;
  };

  // Validates all but the tensors' data.
  static absl::StatusOr<RowWriter> Create(const Batch& batch, const InputTensor& k,
                                          const std::optional<InputTensor>& v);
  // All the rows of tensors that came whole.
  static absl::StatusOr<NewRows> AllRows(const InputTensor& k, const std::optional<InputTensor>& v,
                                         const Region& region);

  // Has an item's tokens written, as its last. Items must be added in their order.
  void Add(const Batch::Item& item) {
    writes_.push_back({&item, {item.length - item.tokens, item.length}});
  }
  // As Job::Stage, for these rows. All the earlier ones must have been staged.
  bool Stage(Launch& launch, const NewRows& rows, const Region& region);

  int64_t k_bytes() const { return int64_t{g().kv_heads} * g().key_bytes(); }  // Of a row.
  int64_t v_bytes() const { return int64_t{g().kv_heads} * g().separate_value_bytes(); }

 private:
  struct Write {
    const Batch::Item* item;
    Range left;  // The positions that are yet to be staged.
  };

  explicit RowWriter(const Batch& batch) : batch_(&batch) {}

  const Geometry& g() const { return batch_->geometry(); }
  // Returns where the device will find as many of the rows from `first` on as there is room for.
  NewRows Upload(Launch& launch, const NewRows& rows, int64_t first, const Region& region) const;

  const Batch* batch_;
  std::vector<Write> writes_;
  size_t staged_ = 0;
};

}  // namespace winnow
