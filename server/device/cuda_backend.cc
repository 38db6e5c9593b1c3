#include <cuda_runtime_api.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "server/device/launch_queue.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

absl::Status Check(cudaError_t error, absl::string_view doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(doing, ": ", cudaGetErrorString(error)));
}

// The runtime remembers a thread's latest error until it is asked for. The calls that enqueue work
// rely on that, and the methods that return a status ask. The current device belongs to a thread
// too.
class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int ordinal) : ordinal_(ordinal) {}

  absl::Status Open() {
    WINNOW_ASSIGN_OR_RETURN(const DeviceKernels* kernels, CudaKernels(ordinal_));
    WINNOW_RETURN_IF_ERROR(Check(cudaSetDevice(ordinal_), "cannot open " + device()));
    WINNOW_RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties_, ordinal_), device()));
    WINNOW_ASSIGN_OR_RETURN(launches_,
                            cuda::LaunchQueue::Create(*this, *kernels, cuda::LimitsOf(ordinal_)));
    return Health();
  }

  std::string device() const override { return absl::StrCat("cuda:", ordinal_); }
  std::string device_name() const override { return properties_.name; }
  std::string gpu_uuid() const override { return {properties_.uuid.bytes, sizeof(cudaUUID_t)}; }
  int heads_per_pass() const override { return 128; }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    void* data = nullptr;
    cudaSetDevice(ordinal_);
    WINNOW_RETURN_IF_ERROR(Check(cudaMalloc(&data, bytes),
                                 absl::StrCat("cannot allocate ", bytes, " bytes on ", device())));
    return Buffer(static_cast<std::byte*>(data), cudaFree);
  }

  absl::StatusOr<Buffer> AllocateHost(size_t bytes) override {
    void* data = nullptr;
    cudaSetDevice(ordinal_);
    WINNOW_RETURN_IF_ERROR(
        Check(cudaMallocHost(&data, bytes), absl::StrCat("cannot pin ", bytes, " bytes")));
    return Buffer(static_cast<std::byte*>(data), cudaFreeHost);
  }

  absl::StatusOr<MirroredBuffer> AllocateMirrored(size_t bytes) override {
    WINNOW_ASSIGN_OR_RETURN(Buffer device, Allocate(bytes));
    WINNOW_ASSIGN_OR_RETURN(Buffer host, AllocateHost(bytes));
    return MirroredBuffer{.host = std::move(host), .device = std::move(device)};
  }

  absl::StatusOr<Buffer> Pin(std::span<std::byte> host) override {
    cudaSetDevice(ordinal_);
    void* device = nullptr;
    if (cudaHostRegister(host.data(), host.size(), cudaHostRegisterMapped) == cudaSuccess) {
      cudaHostGetDevicePointer(&device, host.data(), 0);
    }
    WINNOW_RETURN_IF_ERROR(
        Check(cudaGetLastError(), absl::StrCat("cannot pin ", host.size(), " bytes")));
    return Buffer(static_cast<std::byte*>(device), [host, ordinal = ordinal_](std::byte*) {
      cudaSetDevice(ordinal);
      cudaHostUnregister(host.data());
    });
  }

  absl::Status Start(const LaunchParams& params) override {
    cudaSetDevice(ordinal_);
    WINNOW_RETURN_IF_ERROR(launches_->Start(params));
    return Health();
  }
  absl::StatusOr<std::optional<double>> Collect() override {
    cudaSetDevice(ordinal_);
    const std::optional<double> seconds = launches_->Collect();
    WINNOW_RETURN_IF_ERROR(Health());
    return seconds;
  }

 private:
  absl::Status Health() const {
    const cudaError_t error = cudaGetLastError();
    if (error == cudaSuccess || error == cudaErrorNotReady) return absl::OkStatus();
    return Check(error, device() + " failed");
  }

  int ordinal_;
  cudaDeviceProp properties_{};
  std::unique_ptr<cuda::LaunchQueue> launches_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(int ordinal) {
  auto backend = std::make_unique<CudaBackend>(ordinal);
  WINNOW_RETURN_IF_ERROR(backend->Open());
  return backend;
}

}  // namespace winnow
