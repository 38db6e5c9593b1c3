// Turns a fuzzer's bytes into calls. Random messages would fail the first check, so each call
// starts as a valid one from calls.txtpb, and the bytes say which of its fields to change.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "winnow/wire.h"

namespace winnow::fuzz {

// Gives zeros once it is used up.
class Bytes {
 public:
  explicit Bytes(std::span<const uint8_t> data) : data_(data) {}

  bool empty() const { return data_.empty(); }
  std::span<const uint8_t> rest() const { return data_; }
  uint8_t Byte();
  int Below(int count) { return Byte() % count; }
  // Mostly small, or near a power of two.
  uint64_t Number();

 private:
  std::span<const uint8_t> data_;
};

const std::vector<v1::SessionRequest>& ValidCalls();

// Changes, adds or clears one field, at any depth.
void Mutate(wire::Message& message, Bytes& bytes);

// Puts handles in place of "#N", and packs the numbers that stand for a tensor's data.
void Complete(wire::Message& message, const std::vector<std::string>& handles);

// Adds those that `reply` has.
void CollectHandles(wire::Message& reply, std::vector<std::string>& handles);

}  // namespace winnow::fuzz
