#pragma once

#include "server/device/backend.h"

namespace winnow {

// Passes everything on, so that a test overrides only what is to go wrong.
class WrappedBackend : public Backend {
 public:
  explicit WrappedBackend(std::unique_ptr<Backend> inner = CreateCpuBackend())
      : inner_(std::move(inner)) {}

  std::string device() const override { return inner_->device(); }
  std::string device_name() const override { return inner_->device_name(); }
  int heads_per_pass() const override { return inner_->heads_per_pass(); }
  absl::StatusOr<Buffer> Allocate(size_t bytes) override { return inner_->Allocate(bytes); }
  absl::StatusOr<Buffer> AllocateHost(size_t bytes) override { return inner_->AllocateHost(bytes); }
  absl::StatusOr<MirroredBuffer> AllocateMirrored(size_t bytes) override {
    return inner_->AllocateMirrored(bytes);
  }
  absl::StatusOr<Buffer> Pin(std::span<std::byte> host) override { return inner_->Pin(host); }
  absl::Status Start(const LaunchParams& params) override { return inner_->Start(params); }
  absl::StatusOr<std::optional<double>> Collect() override { return inner_->Collect(); }

 private:
  std::unique_ptr<Backend> inner_;
};

}  // namespace winnow
