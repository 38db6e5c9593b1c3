#include "server/engine/launch.h"

#include <cstring>
#include <utility>

#include "winnow/status_macros.h"

namespace winnow {

absl::StatusOr<Launch> Launch::Create(Backend& backend, int64_t workspace_bytes) {
  const int64_t side_bytes = RoundUp(workspace_bytes / 8, Region::kAlignment);
  const int64_t scratch_bytes = workspace_bytes - 2 * side_bytes;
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
      scratch_{.begin = 0, .capacity = scratch_bytes} {}

int64_t Launch::Region::Take(int64_t bytes) {
  return begin + std::exchange(used, RoundUp(used + bytes, kAlignment));
}

bool Launch::Join(const Geometry& geometry, int q_heads) {
  if (!empty() && geometry != geometry_) return false;
  if (!queries.empty() && q_heads != 0 && q_heads != q_heads_) return false;
  geometry_ = geometry;
  if (q_heads != 0) q_heads_ = q_heads;
  return true;
}

bool Launch::Fits(const Need& need) const {
  return entries() < kMaxStepEntries && (queries.size() + 1) * q_heads_ <= kMaxStepColumns &&
         need.inputs <= inputs_.room() && need.outputs <= outputs_.room() &&
         need.scratch <= scratch_.room();
}

bool Launch::CouldFit(const Need& need) const {
  return need.inputs <= inputs_.empty_room() && need.outputs <= outputs_.empty_room() &&
         need.scratch <= scratch_.empty_room();
}

Address Launch::Input(const void* data, int64_t bytes) {
  const Staged<std::byte> staged = Input<std::byte>(bytes);
  std::memcpy(staged.host.data(), data, bytes);
  return staged.device;
}

Address Launch::Output(const Destination& destination) {
  const int64_t offset = outputs_.Take(destination.rows * destination.row_bytes);
  deliveries_.push_back({offset, destination});
  return mirror_.device.get() + offset;
}

size_t Launch::entries() const {
  return copies.size() + appends.size() + units.size() + queries.size() + reads.size();
}

absl::StatusOr<Seconds> Launch::Run() {
  std::byte* host = mirror_.host.get();
  Address device = mirror_.device.get();
  backend_->Upload(host + inputs_.begin, device + inputs_.begin, inputs_.used);
  backend_->Run(StepParams{geometry_, q_heads_, copies, appends, units, queries, reads});
  backend_->Download(device + outputs_.begin, host + outputs_.begin, outputs_.used);
  WINNOW_ASSIGN_OR_RETURN(const double seconds, backend_->Finish());

  for (const auto& [offset, destination] : deliveries_) {
    const auto [to, row_bytes, rows, stride_bytes] = destination;
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + row * stride_bytes, host + offset + row * row_bytes,
                  row_bytes);
    }
  }
  deliveries_.clear();
  copies.clear();
  appends.clear();
  units.clear();
  queries.clear();
  reads.clear();
  inputs_.used = outputs_.used = scratch_.used = 0;
  return Seconds(seconds);
}

}  // namespace winnow
