#pragma once

#include <deque>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "server/engine/operators/caller.h"

namespace winnow::ops {

// What an operator does on the device: memory from the pool, and steps that run in order, in
// slices. It is written on the caller's thread, and keeps its first error for Run().
class Program {
  struct Place {
    int64_t bytes;
    std::function<absl::StatusOr<Page>(State&, Tenant&, Place&)> obtain;
    Page page;
    std::shared_ptr<Stored> owner;
  };

 public:
  // Some of that memory, or none. It has an address only within the functions given to Add().
  class Operand {
   public:
    Operand() = default;

    template <typename T>
    operator T*() const {  // NOLINT(google-explicit-constructor): it stands for a pointer.
      return reinterpret_cast<T*>(place_ == nullptr ? nullptr : place_->page.address());
    }
    int64_t bytes() const { return place_ == nullptr ? 0 : place_->bytes; }

   private:
    friend class Program;
    explicit Operand(const Place& place) : place_(&place) {}

    const Place* place_ = nullptr;
  };

  // The cost of the units before this one, as bytes that the device could read in that time.
  using Cost = std::function<double(int64_t)>;
  static Cost Each(double bytes) {
    return [=](int64_t units) { return bytes * static_cast<double>(units); };
  }

  // With `keep`, results stay on the server.
  explicit Program(Caller& caller, std::optional<Keep> keep = {}) : caller_(caller), keep_(keep) {}
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  Operand Scratch(int64_t bytes);
  // The data of these two must last until Run() returns. The tensor has passed CheckOperand().
  Operand In(const InputTensor& tensor, const std::string& field);
  template <typename T>
  Operand In(const std::vector<T>& data) {
    return Upload(std::as_bytes(std::span(data)));
  }
  // One of an object's pages. Run() is ABORTED if the object has changed since it was found.
  template <typename T>
  Operand In(const Found<T>& found, int page, int64_t bytes = 0) {
    return Borrow({found.handle, found.field, found.lease, found.about}, page, bytes);
  }

  // Makes an operand one of the call's results, once all steps have run.
  void Return(Operand operand, Output& output, const std::string& field, DType dtype,
              const Shape& shape);
  // The same for a new operand.
  Operand Out(Output& output, const std::string& field, DType dtype, const Shape& shape);

  // Adds a step of some units. `make` gives the operation for a part of them.
  void Add(int64_t units, Cost cost, std::function<Operation(Part)> make);
  void Zero(Operand operand);

  // At the end, makes the operands the pages of a new object, and fills in `receipt`. Needs `keep`.
  void Store(std::shared_ptr<const StoredInfo> about, std::vector<Operand> pages, Receipt& receipt);
  // Or of the one that `owned` belongs to.
  void Replace(Operand owned, std::shared_ptr<const StoredInfo> about, std::vector<Operand> pages);

  absl::Status Run();

 private:
  class Runner;
  struct NewObject {
    int64_t host_bytes;
    Quota::Hold overhead;
  };
  // Stages what the launch has room for, and returns whether that was the last of it.
  using Step = std::function<bool(Launch&)>;

  Operand Upload(std::span<const std::byte> data);
  Operand Borrow(Found<StoredInfo> found, int page, int64_t bytes);
  static void Fill(Stored& stored, std::shared_ptr<const StoredInfo> about,
                   const std::vector<Operand>& pages);

  Caller& caller_;
  std::optional<Keep> keep_;
  absl::Status status_;
  int64_t scratch_bytes_ = 0;
  std::vector<NewObject> stores_;
  std::deque<Place> places_;
  std::vector<std::string> claims_;
  std::vector<Step> launches_;
  std::vector<Step> downloads_;
  std::vector<std::function<void(State&, Tenant&)>> commits_;
};

using Operand = Program::Operand;

}  // namespace winnow::ops
