#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/engine/requests/check.h"
#include "server/engine/scheduling/scheduler.h"

namespace winnow::ops {

// Asks that a call's results stay on the server.
struct Keep {
  absl::string_view idempotency_key;
  std::optional<double> lease_seconds;
};

// What a client is told of an object that is stored for it.
struct Receipt {
  std::string handle;
  Seconds lease{};
};

// One of an operator's results. If it was kept, it has a receipt in place of bytes.
struct Output {
  Tensor tensor;
  Receipt receipt;
};

// A stored object, as it was when a call looked it up.
template <typename T>
struct Found {
  std::string handle;
  std::string field;
  Seconds lease;
  std::shared_ptr<const T> about;
  int64_t version = 0;
};

// Renews its lease. `field` names it in the error.
absl::StatusOr<std::shared_ptr<Stored>> UseStored(const State& state, const Tenant& tenant,
                                                  absl::string_view handle,
                                                  const std::string& field);

// An operator's thread, which does not lead, and so reaches the engine's state only through jobs.
class Caller {
 public:
  Caller(Scheduler& scheduler, const CallOptions& call, std::optional<Keep> keep = {})
      : scheduler_(scheduler), call_(call), keep_(keep) {}

  const EngineOptions& options() const { return scheduler_.options(); }
  RequestMemory& memory() const { return *call_.memory; }
  const std::optional<Keep>& keep() const { return keep_; }

  absl::Status Run(std::unique_ptr<Job> job, Scheduler::Sequences handles = {}) {
    return scheduler_.Run(std::move(job), std::move(handles), call_);
  }

  template <typename T>
  absl::StatusOr<Found<T>> Find(absl::string_view handle, const std::string& field) {
    WINNOW_ASSIGN_OR_RETURN(const Found<StoredInfo> any, FindAny(handle, field));
    auto about = std::dynamic_pointer_cast<const T>(any.about);
    if (about == nullptr) return Invalid("%s has a handle that is not a %s's", field, field);
    return Found<T>{std::string(handle), field, any.lease, std::move(about), any.version};
  }

  absl::Status Fetch(const InputTensor& tensor, const std::string& field, Output& out);
  // The tensor with its data, which is fetched if it has a handle. It lasts as long as this does.
  absl::StatusOr<InputTensor> OnHost(const InputTensor& tensor, const std::string& field);
  // The same for a tensor of integers in this shape.
  absl::StatusOr<Indices> ReadIndices(const InputTensor& tensor, const std::string& field,
                                      const Shape& shape, absl::string_view meaning);
  // For a tensor of any dtype, 1 for each element that is not zero.
  absl::StatusOr<std::vector<uint8_t>> ReadFlags(const InputTensor& tensor,
                                                 const std::string& field);

  // That it is no larger than the pool.
  absl::Status CheckRoom(absl::string_view what, int64_t bytes) const;
  // Before host memory is taken for something that must then go to the pool.
  absl::Status TakeRoom(absl::string_view what, int64_t bytes) const;

 private:
  absl::StatusOr<Found<StoredInfo>> FindAny(absl::string_view handle, const std::string& field);

  Scheduler& scheduler_;
  const CallOptions& call_;
  std::optional<Keep> keep_;
  std::deque<Output> fetched_;
};

}  // namespace winnow::ops
