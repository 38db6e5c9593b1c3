#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/device/backend.h"
#include "server/engine/options.h"

namespace winnow {

// A piece of work for the device, which any number of requests fill together. Their inputs and
// outputs pass through a workspace that is allocated once.
class Launch {
 public:
  static constexpr int64_t kAlignment = 16;
  // A byte that crosses from or to the host takes as long as this many of the device's own.
  static constexpr int64_t kTransferCost = 256;

  // What some work takes: entries in the lists, and bytes of the workspace. Each piece of those
  // must be counted with kAlignment more.
  struct Need {
    int64_t entries = 1;
    int64_t inputs = 0;
    int64_t outputs = 0;
    int64_t scratch = 0;

    Need operator+(const Need& other) const {
      return {entries + other.entries, inputs + other.inputs, outputs + other.outputs,
              scratch + other.scratch};
    }
  };

  template <typename T>
  struct Staged {
    std::span<T> host;
    T* device;
  };

  static absl::StatusOr<Launch> Create(Backend& backend, int64_t workspace_bytes);

  // A launch serves one pool and one number of query heads, 0 meaning no queries. Returns false if
  // it is already taken by others.
  bool Join(const PagePool& pool, int q_heads);
  bool Fits(const Need& need) const;
  // The same for an empty launch.
  bool CouldFit(const Need& need) const;
  // How many more rows of this size fit, in the workspace and in the allowance.
  int64_t input_room(int64_t row_bytes) const { return Room(inputs_, row_bytes); }
  int64_t output_room(int64_t row_bytes) const { return Room(outputs_, row_bytes); }

  // These two also spend the allowance. What lies in `region` is transferred in place.
  Address Input(const void* data, int64_t bytes, const Region& region = {});
  // Rows that lie together on the device, and have reached `to` once the launch is collected.
  struct Destination {
    void* to;
    int64_t row_bytes;
    int64_t rows = 1;
    int64_t stride_bytes = 0;
  };
  Address Output(const Destination& destination, const Region& region = {});

  // The same in elements.
  template <typename T>
  T* Output(T* to, int64_t width, int64_t rows = 1, int64_t stride = 0) {
    constexpr int64_t kSize = sizeof(T);
    return reinterpret_cast<T*>(Output({to, width * kSize, rows, stride * kSize}));
  }

  // An input for the caller to fill.
  template <typename T>
  Staged<T> Input(int64_t count) {
    const int64_t offset = Take(inputs_, count * int64_t{sizeof(T)});
    return {{reinterpret_cast<T*>(mirror_.host.get() + offset), static_cast<size_t>(count)},
            reinterpret_cast<T*>(mirror_.device.get() + offset)};
  }
  Address Scratch(int64_t bytes) { return scratch_memory_.get() + scratch_.TakeFirst(bytes); }
  // Scoring gets all the scratch that is not handed out. This keeps that much more for it.
  void KeepForScoring(int64_t bytes) { scratch_.TakeLast(bytes); }

  void AddQueries(const StagedTokens& tokens) {
    queries_.push_back(tokens);
    query_tokens_ += tokens.descriptor.tokens;
  }

  int heads_per_pass() const { return backend_->heads_per_pass(); }
  // It is above 0, and no other filling of any launch has it.
  uint64_t number() const { return number_; }
  bool empty() const { return entries() == 0; }
  int64_t entries() const;

  absl::Status Start();
  // Once the device is done, returns its time and leaves the launch empty. Launches are collected
  // in the order in which they were started.
  absl::StatusOr<std::optional<Seconds>> Collect();

  // How much more the launch should take on, as bytes that the device could read in that time.
  // Work is added for as long as this is above zero.
  int64_t allowance = 0;

  std::vector<Copy> copies;
  std::vector<StagedTokens> writes;
  std::vector<PageRead> reads;
  std::vector<Operation> operations;

 private:
  // Part of the workspace. What is staged comes first in it, and so crosses in one piece.
  struct Area {
    int64_t begin;
    int64_t capacity;
    int64_t first = 0;
    int64_t last = 0;

    int64_t room() const { return capacity - first - last; }
    int64_t TakeFirst(int64_t bytes);
    int64_t TakeLast(int64_t bytes);
  };

  struct StagedOutput {
    int64_t offset;
    Destination destination;
  };

  Launch(Backend& backend, MirroredBuffer mirror, Buffer scratch, int64_t side_bytes,
         int64_t scratch_bytes);

  int64_t Room(const Area& area, int64_t row_bytes) const;
  int64_t Take(Area& area, int64_t bytes, bool staged = true);

  Backend* backend_;
  MirroredBuffer mirror_;
  Buffer scratch_memory_;
  Area inputs_;
  Area outputs_;
  Area scratch_;
  std::vector<Copy> uploads_;
  std::vector<Copy> downloads_;
  std::vector<StagedOutput> staged_outputs_;
  std::vector<StagedTokens> queries_;
  int64_t query_tokens_ = 0;
  PagePool pool_;
  int q_heads_ = 0;
  uint64_t number_;
};

}  // namespace winnow
