// Hugging Face's safetensors format: the length of a JSON header, that header, and the data.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "files/files.h"
#include "winnow/tensor.h"

namespace winnow::client {

using Metadata = std::map<std::string, std::string>;

absl::Status SaveSafetensors(const std::string& path, const Metadata& metadata,
                             const std::map<std::string, Tensor>& tensors);

// A file of which only the header has been read.
struct SafetensorsFile {
  struct Entry {
    TensorView view;  // With no data.
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  static absl::StatusOr<SafetensorsFile> Open(const std::string& path);
  absl::StatusOr<Tensor> Read(const Entry& entry) const;

  std::string path;
  File file;
  Metadata metadata;
  std::map<std::string, Entry> entries;
};

}  // namespace winnow::client
