#include "server/engine/scheduling/launch.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "winnow/status_macros.h"

namespace winnow {
namespace {

uint64_t NewLaunchNumber() {
  static std::atomic<uint64_t> latest = 0;
  return ++latest;
}

}  // namespace

absl::StatusOr<Launch> Launch::Create(Backend& backend, int64_t workspace_bytes) {
  const int64_t side_bytes = RoundUp(workspace_bytes / 8, kAlignment);
  const int64_t scratch_bytes = RoundUp(workspace_bytes, kAlignment) - 2 * side_bytes;
  WINNOW_ASSIGN_OR_RETURN(MirroredBuffer mirror, backend.AllocateMirrored(2 * side_bytes));
  WINNOW_ASSIGN_OR_RETURN(Buffer scratch, backend.Allocate(scratch_bytes));
  return Launch(backend, std::move(mirror), std::move(scratch), side_bytes, scratch_bytes);
}

Launch::Launch(Backend& backend, MirroredBuffer mirror, Buffer scratch, int64_t side_bytes,
               int64_t scratch_bytes)
    : backend_(&backend),
      mirror_(std::move(mirror)),
      scratch_memory_(std::move(scratch)),
      inputs_{.begin = 0, .capacity = side_bytes},
      outputs_{.begin = side_bytes, .capacity = side_bytes},
      scratch_{.begin = 0, .capacity = scratch_bytes},
      number_(NewLaunchNumber()) {}

int64_t Launch::Area::TakeFirst(int64_t bytes) {
  return begin + std::exchange(first, first + RoundUp(bytes, kAlignment));
}

int64_t Launch::Area::TakeLast(int64_t bytes) {
  last += RoundUp(bytes, kAlignment);
  return begin + capacity - last;
}

bool Launch::Join(const PagePool& pool, int q_heads) {
  if (!empty() && pool != pool_) return false;
  if (!queries_.empty() && q_heads != 0 && q_heads != q_heads_) return false;
  pool_ = pool;
  if (q_heads != 0) q_heads_ = q_heads;
  return true;
}

bool Launch::Fits(const Need& need) const {
  return entries() + need.entries <= kMaxLaunchEntries &&
         (query_tokens_ + need.entries) * q_heads_ <= kMaxLaunchColumns &&
         need.inputs <= inputs_.room() && need.outputs <= outputs_.room() &&
         need.scratch <= scratch_.room();
}

bool Launch::CouldFit(const Need& need) const {
  return need.inputs <= inputs_.capacity && need.outputs <= outputs_.capacity &&
         need.scratch <= scratch_.capacity;
}

int64_t Launch::Room(const Area& area, int64_t row_bytes) const {
  if (allowance <= 0) return 0;
  return std::min(area.room() / row_bytes, CeilDiv(allowance, kTransferCost * row_bytes));
}

int64_t Launch::Take(Area& area, int64_t bytes, bool staged) {
  allowance -= kTransferCost * bytes;
  return staged ? area.TakeFirst(bytes) : area.TakeLast(bytes);
}

// In both of these, one transfer is kept for what is staged.
Address Launch::Input(const void* data, int64_t bytes, const Region& region) {
  if (Address pinned = region.OnDevice(data); pinned && uploads_.size() + 1 < kMaxTransfers) {
    uploads_.push_back({pinned, mirror_.device.get() + Take(inputs_, bytes, false), bytes});
    return uploads_.back().to;
  }
  const Staged<std::byte> staged = Input<std::byte>(bytes);
  std::memcpy(staged.host.data(), data, bytes);
  return staged.device;
}

Address Launch::Output(const Destination& destination, const Region& region) {
  const int64_t bytes = destination.rows * destination.row_bytes;
  Address pinned = region.OnDevice(destination.to);
  const bool staged = pinned == nullptr || downloads_.size() + 1 == kMaxTransfers;
  const int64_t offset = Take(outputs_, bytes, staged);
  if (staged) {
    staged_outputs_.push_back({offset, destination});
  } else {
    downloads_.push_back({mirror_.device.get() + offset, pinned, bytes});
  }
  return mirror_.device.get() + offset;
}

int64_t Launch::entries() const {
  return std::ssize(copies) + std::ssize(writes) + std::ssize(queries_) + std::ssize(reads) +
         std::ssize(operations);
}

absl::Status Launch::Start() {
  std::byte* host = mirror_.host.get();
  Address device = mirror_.device.get();
  uploads_.push_back({host + inputs_.begin, device + inputs_.begin, inputs_.first});
  downloads_.push_back({device + outputs_.begin, host + outputs_.begin, outputs_.first});
  return backend_->Start(
      {.pool = pool_,
       // Tables lie in the arena that representations do.
       .tables = reinterpret_cast<const int*>(pool_.representations.base),
       .q_heads = q_heads_,
       .scoring_scratch =
           std::span(scratch_memory_.get(), scratch_.capacity).subspan(scratch_.first),
       .uploads = uploads_,
       .copies = copies,
       .writes = writes,
       .queries = queries_,
       .reads = reads,
       .operations = operations,
       .downloads = downloads_});
}

absl::StatusOr<std::optional<Seconds>> Launch::Collect() {
  WINNOW_ASSIGN_OR_RETURN(const std::optional<double> seconds, backend_->Collect());
  if (!seconds) return std::nullopt;
  for (const auto& [offset, destination] : staged_outputs_) {
    const auto [to, row_bytes, rows, stride_bytes] = destination;
    for (int64_t row = 0; row < rows && row_bytes > 0; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + row * stride_bytes,
                  mirror_.host.get() + offset + row * row_bytes, row_bytes);
    }
  }
  [](auto&... lists) { (lists.clear(), ...); }(uploads_, copies, writes, queries_, reads,
                                               operations, downloads_, staged_outputs_);
  for (Area* area : {&inputs_, &outputs_, &scratch_}) area->first = area->last = 0;
  query_tokens_ = 0;
  number_ = NewLaunchNumber();
  return Seconds(*seconds);
}

}  // namespace winnow
