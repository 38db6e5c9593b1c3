// Hugging Face's safetensors format: the length of a JSON header, that header, and the data.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "winnow/tensor.h"

namespace winnow::client {

// Names and metadata that are written must need no escaping.
struct Safetensors {
  std::map<std::string, std::string> metadata;
  std::map<std::string, Tensor> tensors;

  static absl::StatusOr<Safetensors> Load(const std::string& path);
  absl::Status Save(const std::string& path) const;
};

}  // namespace winnow::client
