#include "server/engine/operators/program.h"

#include <algorithm>
#include <ranges>

namespace winnow::ops {
namespace {

// A kernel's launch takes about as long as reading this much.
constexpr int64_t kLaunchCost = 8 << 20;
// The host memory of any stored object, with its handle.
constexpr int64_t kStoredBytes = 512;

struct StoredTensorInfo final : StoredInfo {
  StoredTensorInfo(DType type, int64_t size) : dtype(type), bytes(size) {}

  DType dtype;
  int64_t bytes;
};

// A step that moves `total` bytes through the workspace. `copy` places the next of them.
template <typename Copy>
auto InPieces(int64_t total, int64_t (Launch::*room)(int64_t) const, Copy copy) {
  return [=, done = int64_t{0}](Launch& launch) mutable {
    const int64_t bytes =
        std::min(total - done, (launch.*room)(Launch::kAlignment)*Launch::kAlignment);
    if (bytes > 0) launch.operations.emplace_back(copy(launch, done, bytes));
    return (done += bytes) == total;
  };
}

}  // namespace

class Program::Runner final : public Job {
 public:
  explicit Runner(Program& program) : program_(program) {}
  // Only the leader may let go of pages, and it is the leader that destroys a job.
  ~Runner() override {
    for (Place& place : program_.places_) place.page = {}, place.owner = nullptr;
  }

  bool lengthy() const override { return true; }

  absl::Status Start(State& state, Tenant& tenant, const Launch& /*launch*/) override {
    if (!program_.stores_.empty() && !tenant.handles.IsRetry(program_.keep_->idempotency_key)) {
      WINNOW_RETURN_IF_ERROR(CheckLimit("stored objects",
                                        tenant.stored + std::ssize(program_.stores_),
                                        state.options.max_stored, "max_stored"));
      for (auto& [bytes, overhead] : program_.stores_) {
        WINNOW_ASSIGN_OR_RETURN(overhead, state.host_memory.overhead.Take(tenant.identity, bytes));
      }
    }
    for (Place& place : program_.places_) {
      WINNOW_ASSIGN_OR_RETURN(place.page, place.obtain(state, tenant, place));
    }
    return absl::OkStatus();
  }

  bool Stage(Launch& launch) override {
    for (; next_ < program_.launches_.size(); ++next_) {
      if (launch.allowance <= 0 || !launch.Fits({}) || !program_.launches_[next_](launch))
        return false;
    }
    return true;
  }

  void Finish(State& state, Tenant& tenant, Seconds /*compute*/) override {
    for (const auto& commit : program_.commits_) commit(state, tenant);
  }

 private:
  Program& program_;
  size_t next_ = 0;
};

Operand Program::Scratch(int64_t bytes) {
  status_.Update(caller_.CheckRoom("the call's tensors", scratch_bytes_ += bytes));
  return Operand(
      places_.emplace_back(bytes, [=](State&, Tenant& tenant, Place&) -> absl::StatusOr<Page> {
        return bytes == 0 ? Page() : tenant.memory.device.Allocate(bytes);
      }));
}

Operand Program::Upload(std::span<const std::byte> data) {
  const Operand to = Scratch(std::ssize(data));
  launches_.emplace_back(
      InPieces(to.bytes(), &Launch::input_room, [=](Launch& launch, int64_t at, int64_t bytes) {
        return CopyParams{launch.Input(&data[at], bytes), Address{to} + at, bytes};
      }));
  return to;
}

Operand Program::In(const InputTensor& tensor, const std::string& field) {
  if (tensor.handle.empty()) return Upload(std::as_bytes(std::span(tensor.data)));
  const auto obtain = [tensor, field](State& state, Tenant& tenant,
                                      Place& place) -> absl::StatusOr<Page> {
    WINNOW_ASSIGN_OR_RETURN(place.owner, UseStored(state, tenant, tensor.handle, field));
    const auto* about = dynamic_cast<const StoredTensorInfo*>(place.owner->about.get());
    if (about == nullptr) return Invalid("%s has a handle that is not a tensor's", field);
    if (about->dtype == DTypeOf(tensor) && about->bytes == place.bytes)
      return place.owner->pages[0];
    return Invalid("%s is %s of shape %s, and must match its handle's %d elements of %s", field,
                   NameOf(DTypeOf(tensor)), Format(ShapeOf(tensor)),
                   about->bytes / SizeOf(about->dtype), NameOf(about->dtype));
  };
  return Operand(places_.emplace_back(*BytesOf(tensor, field), obtain));
}

Operand Program::Borrow(Found<StoredInfo> found, int page, int64_t bytes) {
  claims_.push_back(found.handle);
  const auto obtain = [found = std::move(found), page](State& state, Tenant& tenant,
                                                       Place& place) -> absl::StatusOr<Page> {
    WINNOW_ASSIGN_OR_RETURN(place.owner, UseStored(state, tenant, found.handle, found.field));
    if (place.owner->about == found.about) return place.owner->pages[page];
    return absl::AbortedError(found.field + " has changed");
  };
  return Operand(places_.emplace_back(bytes, obtain));
}

void Program::Return(Operand operand, Output& output, const std::string& field, DType dtype,
                     const Shape& shape) {
  if (keep_) {
    status_.Update(Describe(output.tensor, field, dtype, shape).status());
    return Store(std::make_shared<StoredTensorInfo>(dtype, operand.bytes()), {operand},
                 output.receipt);
  }
  status_.Update(caller_.CheckRoom(field, operand.bytes()));
  if (!status_.ok()) return;
  status_ = Allocate(output.tensor, field, dtype, shape, caller_.memory());
  downloads_.emplace_back(InPieces(
      operand.bytes(), &Launch::output_room,
      [operand, to = Elements(output.tensor).data()](Launch& launch, int64_t at, int64_t bytes) {
        return CopyParams{Address{operand} + at, launch.Output({to + at, bytes}), bytes};
      }));
}

Operand Program::Out(Output& output, const std::string& field, DType dtype, const Shape& shape) {
  const absl::StatusOr<int64_t> bytes = Describe(output.tensor, field, dtype, shape);
  status_.Update(bytes.status());
  const Operand operand = Scratch(bytes.value_or(0));
  Return(operand, output, field, dtype, shape);
  return operand;
}

void Program::Add(int64_t units, Cost cost, std::function<Operation(Part)> make) {
  if (units == 0) return;
  launches_.emplace_back([units, cost = std::move(cost), make = std::move(make),
                          part = Part{}](Launch& launch) mutable {
    // The part ends with the unit that spends the allowance.
    const double before = cost(part.begin = part.end);
    const int64_t last = std::min(units, part.begin + Part::kMost);
    const auto ends = std::views::iota(part.begin + 1, last);
    const auto affordable = [&](int64_t end) {
      return cost(end) - before < static_cast<double>(launch.allowance);
    };
    part.end = part.begin + 1 + (std::ranges::partition_point(ends, affordable) - ends.begin());
    launch.allowance -= kLaunchCost + static_cast<int64_t>(cost(part.end) - before);
    launch.operations.push_back(make(part));
    return part.end == units;
  });
}

void Program::Zero(Operand operand) {
  constexpr int64_t kUnit = 1 << 16;
  Add(CeilDiv(operand.bytes(), kUnit), Each(kUnit), [=](Part part) {
    return CopyParams{nullptr, Address{operand} + part.begin * kUnit,
                      std::min(operand.bytes(), part.end * kUnit) - part.begin * kUnit};
  });
}

void Program::Fill(Stored& stored, std::shared_ptr<const StoredInfo> about,
                   const std::vector<Operand>& pages) {
  stored.about = std::move(about);
  stored.pages.clear();
  for (const Operand operand : pages) stored.pages.push_back(operand.place_->page);
}

void Program::Store(std::shared_ptr<const StoredInfo> about, std::vector<Operand> pages,
                    Receipt& receipt) {
  const absl::StatusOr<Seconds> lease = ChooseLease(keep_->lease_seconds, caller_.options());
  status_.Update(lease.status());
  status_.Update(CheckKey(keep_->idempotency_key));
  const auto index = static_cast<int>(stores_.size());
  stores_.push_back({kStoredBytes + about->host_bytes()});
  commits_.emplace_back([this, &receipt, key = keep_->idempotency_key, lease, index,
                         about = std::move(about),
                         pages = std::move(pages)](State& state, Tenant& tenant) {
    const auto stored = tenant.handles.AddOnce<Stored>(key, index, state.options.now(), [&] {
      auto made = std::make_shared<Stored>(tenant.stored);
      made->lease = *lease;
      made->overhead = std::move(stores_[index].overhead);
      Fill(*made, about, pages);
      return made;
    });
    receipt = {stored->handle, stored->lease};
  });
}

void Program::Replace(Operand owned, std::shared_ptr<const StoredInfo> about,
                      std::vector<Operand> pages) {
  commits_.emplace_back(
      [owned, about = std::move(about), pages = std::move(pages)](State&, Tenant&) {
        Fill(*owned.place_->owner, about, pages);
        ++owned.place_->owner->version;
      });
}

absl::Status Program::Run() {
  WINNOW_RETURN_IF_ERROR(status_);
  std::ranges::move(downloads_, std::back_inserter(launches_));
  return caller_.Run(std::make_unique<Runner>(*this), {claims_.begin(), claims_.end()});
}

}  // namespace winnow::ops
