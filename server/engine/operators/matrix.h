// A block-sparse matrix, as the host knows it.
#pragma once

#include <span>

#include "server/engine/operators/index.h"
#include "server/engine/operators/random.h"
#include "server/engine/operators/shapes.h"

namespace winnow::ops {

// In blocks.
struct Position {
  int row;
  int column;

  auto operator<=>(const Position&) const = default;
};

struct MatrixSpec {
  DType dtype;
  int height;
  int width;
  int block_height;
  int block_width;

  // `dtype` is a DType's number.
  static absl::StatusOr<MatrixSpec> Parse(int dtype, int64_t height, int64_t width,
                                          int64_t block_height, int64_t block_width);

  int rows() const { return height / block_height; }
  int columns() const { return width / block_width; }
  int64_t positions() const { return int64_t{rows()} * columns(); }
  int block_size() const { return block_height * block_width; }
  int64_t block_bytes() const { return int64_t{block_size()} * SizeOf(dtype); }

  // The position that an index tensor has at `i` and `i + 1`.
  absl::StatusOr<Position> ReadPosition(const Indices& indices, absl::string_view field,
                                        int64_t i) const;
  // `count` of the positions that are not `taken`, at random. There must be that many.
  std::vector<Position> ChooseFree(std::vector<Position> taken, int64_t count,
                                   Random& random) const;
};

struct Matrix final : StoredInfo {
  enum Page : uint8_t {
    kValues,
    kPositions,
    kByRow,
    kByColumn = kByRow + PlacedIndex::kPages,
    kPages = kByColumn + PlacedIndex::kPages
  };

  // An error if two slots have the same position.
  static absl::StatusOr<std::shared_ptr<Matrix>> Create(const MatrixSpec& spec,
                                                        std::vector<Position> positions);

  int64_t host_bytes() const override {
    return slots() * int64_t{sizeof(Position)} + by_row.host_bytes() + by_column.host_bytes();
  }
  int64_t slots() const { return std::ssize(positions); }
  int64_t bytes() const { return slots() * spec.block_bytes(); }
  Shape values_shape() const { return {slots(), spec.block_height, spec.block_width}; }
  absl::Status CheckValues(const InputTensor& values) const;
  // Its pages, with a new upload of its index.
  std::vector<Operand> Upload(Program& program, Operand values) const;

  MatrixSpec spec;
  std::vector<Position> positions;  // By slot.
  Index by_row;
  Index by_column;
  // The latest Prune, for its retries.
  std::string prune_key;
  std::string prune_reply;
};

// Finds one, and takes the host memory with which a call may copy and reorder its index.
absl::StatusOr<Found<Matrix>> FindMatrixToChange(Caller& caller, absl::string_view handle);

inline Operand ValuesOf(Program& program, const Found<Matrix>& matrix) {
  return program.In(matrix, Matrix::kValues, matrix.about->bytes());
}
absl::Status FetchValues(Caller& caller, const Found<Matrix>& matrix, Output& values);
// Once the program has run.
void ReplaceValues(Program& program, const Found<Matrix>& matrix, Operand values);

}  // namespace winnow::ops
