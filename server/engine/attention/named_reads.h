#pragma once

#include "server/engine/attention/batch.h"
#include "server/engine/requests/check.h"

namespace winnow {

// The blocks or tokens that a caller has named for its queries, in place of a selection.
class NamedReads {
 public:
  // `options` must name some.
  static absl::StatusOr<NamedReads> Create(const Batch& batch,
                                           const BatchRequest::Options& options);

  int64_t input_bytes() const { return entries() * int64_t{2 * sizeof(int)}; }

  // Stages the lists of these tokens, which begin at `row` of the request. Returns the bytes that
  // they will read.
  int64_t Stage(const Layer& layer, int64_t row, StagedTokens& tokens, Launch& launch) const;

 private:
  NamedReads(const Geometry& geometry, const InputTensor& tensor, int run_tokens)
      : geometry_(geometry),
        indices_(tensor),
        width_(static_cast<int>(tensor.shape[2])),
        run_tokens_(run_tokens) {}

  int64_t entries() const { return int64_t{geometry_.kv_heads} * width_; }
  absl::Status CheckItem(const Batch::Item& item, const std::string& field) const;

  Geometry geometry_;
  Indices indices_;
  int width_;
  int run_tokens_;
};

}  // namespace winnow
