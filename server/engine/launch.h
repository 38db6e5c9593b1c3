#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/engine/options.h"

namespace winnow {

// The device's next piece of work, which any number of requests fill together. Their inputs go up
// in one copy and their outputs come down in one, through a workspace that is allocated once.
class Launch {
 public:
  // What a piece of work takes of the workspace, in bytes, in up to kMaxPieces pieces of each kind.
  struct Need {
    int64_t inputs = 0;
    int64_t outputs = 0;
    int64_t scratch = 0;
  };
  static constexpr int kMaxPieces = 8;

  template <typename T>
  struct Staged {
    std::span<T> host;
    T* device;
  };

  static absl::StatusOr<Launch> Create(Backend& backend, int64_t workspace_bytes);

  // A launch serves one geometry and one number of query heads, 0 meaning no queries. Returns false
  // if it is already taken by others.
  bool Join(const Geometry& geometry, int q_heads);
  // Whether there is room for one more entry in a list, with what it needs.
  bool Fits(const Need& need) const;
  // The same for an empty launch.
  bool CouldFit(const Need& need) const;
  // How many pieces of this size fit, at most.
  int64_t input_room(int64_t bytes) const { return inputs_.room() / bytes; }
  int64_t output_room(int64_t bytes) const { return outputs_.room() / bytes; }

  template <typename T>
  Staged<T> Input(int64_t count) {
    const int64_t offset = inputs_.Take(count * int64_t{sizeof(T)});
    return {{reinterpret_cast<T*>(mirror_.host.get() + offset), static_cast<size_t>(count)},
            reinterpret_cast<T*>(mirror_.device.get() + offset)};
  }
  Address Input(const void* data, int64_t bytes);
  Address Scratch(int64_t bytes) { return scratch_memory_.get() + scratch_.Take(bytes); }

  // Rows that lie together on the device, and reach `to` at the end of Run().
  struct Destination {
    void* to;
    int64_t row_bytes;
    int64_t rows = 1;
    int64_t stride_bytes = 0;
  };
  Address Output(const Destination& destination);

  bool empty() const { return entries() == 0; }
  size_t entries() const;

  // Runs it, waits, and leaves it empty. Returns the device's time.
  absl::StatusOr<Seconds> Run();

  std::vector<Copy> copies;
  std::vector<TokenRun> appends;
  std::vector<Unit> units;
  std::vector<Query> queries;
  std::vector<TokenRun> reads;

 private:
  struct Region {
    static constexpr int64_t kAlignment = 16;

    int64_t begin;
    int64_t capacity;
    int64_t used = 0;

    int64_t empty_room() const { return capacity - kMaxPieces * kAlignment; }
    int64_t room() const { return empty_room() - used; }
    int64_t Take(int64_t bytes);
  };

  struct Delivery {
    int64_t offset;
    Destination destination;
  };

  Launch(Backend& backend, MirroredBuffer mirror, Buffer scratch, int64_t side_bytes,
         int64_t scratch_bytes);

  Backend* backend_;
  MirroredBuffer mirror_;
  Buffer scratch_memory_;
  Region inputs_;
  Region outputs_;
  Region scratch_;
  std::vector<Delivery> deliveries_;
  Geometry geometry_;
  int q_heads_ = 0;
};

}  // namespace winnow
