#pragma once

#include "absl/status/statusor.h"
#include "kernels/geometry.h"
#include "winnow/v1/attention.pb.h"

namespace winnow {

// How a budget falls on one query token's blocks.
struct Pick {
  Range blocks;      // Those in view.
  Range candidates;  // Those that are not sinks or recent.
  int count;         // How many to read, in all.
  int tokens;        // What they hold.

  bool exact() const { return count == blocks.size(); }
};

// A valid Selection, with its defaults filled in.
class Selector {
 public:
  static absl::StatusOr<Selector> Create(const v1::Selection& selection, const Geometry& geometry);

  Pick PickFor(Range view) const;
  bool dense() const { return dense_; }
  bool shared() const { return shared_; }
  // 0 for none.
  float mass() const { return mass_; }

 private:
  Selector() = default;

  bool dense_ = false;
  bool shared_ = false;
  float mass_ = 0;
  int block_size_ = 0;
  int sinks_ = 0;
  int recent_ = 0;
  // A token gets the larger of these two.
  int64_t budget_ = 0;
  double ratio_ = 0;
};

}  // namespace winnow
