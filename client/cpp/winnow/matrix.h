// Block-sparse matrices on the server. proto/winnow/v1/matrix.proto has the shapes and limits.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "winnow/results.h"
#include "winnow/tensor.h"

namespace winnow {

namespace client {
class Server;
}

struct BlockMatrixSpec {
  DType dtype = DType::kFloat32;
  int64_t height = 0;
  int64_t width = 0;
  int64_t block_height = 32;
  int64_t block_width = 32;
};

struct BlockMatrixSource {
  // Which blocks it has: at most one of these. The default is all.
  std::optional<TensorView> positions;
  std::optional<TensorView> mask;
  std::optional<int64_t> count;
  // What they hold: at most one of these. The default is zeros.
  std::optional<TensorView> dense;
  std::optional<TensorView> values;
  bool random = false;

  uint64_t seed = 0;
};

// A cheap reference to a matrix W, from Operators.
class BlockMatrix {
 public:
  const Handle& handle() const { return handle_; }
  const BlockMatrixSpec& spec() const { return spec_; }
  int64_t slots() const { return slots_; }

  // The same matrix, but that its products stay on the server.
  BlockMatrix Keeping() const;

  // x W' with `transpose`, or else x W. Each is the other's backward. `values` stand in for W's
  // own.
  absl::StatusOr<Tensor> Matmul(const TensorView& x, bool transpose = true,
                                const std::optional<TensorView>& values = {}) const;
  // a' b on W's blocks, which is the gradient of its values. The second makes that its values.
  absl::StatusOr<Tensor> SampledProduct(const TensorView& a, const TensorView& b) const;
  absl::Status OverwriteWithProduct(const TensorView& a, const TensorView& b) const;

  // It rises with every change, whichever client makes it.
  absl::StatusOr<int64_t> Version() const;
  absl::StatusOr<BlockIndex> Index() const;
  absl::StatusOr<Tensor> Values() const;
  absl::Status SetValues(const TensorView& values) const;
  absl::StatusOr<Tensor> ToDense() const;
  // As safetensors. The file appears whole or not at all.
  absl::Status Save(const std::string& path) const;

  absl::StatusOr<Tensor> BlockNorm() const;
  // `moves` is [n, 3]: a row, a column and the slot that goes there.
  absl::Status BlockReplace(const TensorView& moves) const;
  // Returns 1 for each slot that stayed.
  absl::StatusOr<Tensor> Prune(double ratio, uint64_t seed = 0) const;

 private:
  friend class Operators;
  BlockMatrix(std::shared_ptr<client::Server> server, Handle handle, const BlockMatrixSpec& spec,
              int64_t slots)
      : server_(std::move(server)), handle_(std::move(handle)), spec_(spec), slots_(slots) {}

  std::shared_ptr<client::Server> server_;
  Handle handle_;
  BlockMatrixSpec spec_;
  int64_t slots_;
  bool keep_ = false;
};

}  // namespace winnow
