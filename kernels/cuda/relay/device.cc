#include <cudaTypedefs.h>

#include <array>
#include <optional>

#include "kernels/cuda/primitives/on_device.h"
#include "kernels/cuda/relay/exchange.h"
#include "kernels/device_kernels.h"
#include "kernels/paged/remote/relay_device.h"
#include "winnow/status_macros.h"

namespace winnow::paged::remote {
namespace {

// While any graph is being captured, CUDA forbids a thread to allocate, unless it asks for this.
template <typename Body>
absl::Status DespiteCapture(int ordinal, const Body& body) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const absl::Status status = cuda::OnDevice(ordinal, body);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return status;
}

class CudaRelayDevice final : public RelayDevice {
 public:
  explicit CudaRelayDevice(int ordinal) : ordinal_(ordinal) {}
  ~CudaRelayDevice() override {
    if (latest_ != nullptr) cudaEventDestroy(latest_);
  }

  absl::Status Open() {
    return DespiteCapture(ordinal_, [this] {
      cudaDeviceProp properties{};
      cudaGetDeviceProperties(&properties, ordinal_);
      uuid_.assign(properties.uuid.bytes, sizeof(cudaUUID_t));
      cudaEventCreateWithFlags(&latest_, cudaEventDisableTiming);
      cudaGetDriverEntryPointByVersion("cuStreamBatchMemOp",
                                       reinterpret_cast<void**>(&run_operations_), 12000,
                                       cudaEnableDefault);
      cuda::LoadRelayKernels();
    });
  }

  std::string uuid() const override { return uuid_; }

  absl::StatusOr<Memory> AllocatePinned(int64_t bytes) override {
    void* data = nullptr;
    WINNOW_RETURN_IF_ERROR(DespiteCapture(ordinal_, [&] { cudaMallocHost(&data, bytes); }));
    return Memory(static_cast<std::byte*>(data), [ordinal = ordinal_](std::byte* pinned) {
      DespiteCapture(ordinal, [&] { cudaFreeHost(pinned); }).IgnoreError();
    });
  }

  absl::StatusOr<Memory> Pin(std::span<std::byte> host) override {
    void* data = nullptr;
    WINNOW_RETURN_IF_ERROR(DespiteCapture(ordinal_, [&] {
      if (cudaHostRegister(host.data(), host.size(), cudaHostRegisterMapped) == cudaSuccess) {
        cudaHostGetDevicePointer(&data, host.data(), 0);
      }
    }));
    return Memory(static_cast<std::byte*>(data), [ordinal = ordinal_, host](std::byte*) {
      DespiteCapture(ordinal, [&] { cudaHostUnregister(host.data()); }).IgnoreError();
    });
  }

  bool IsCapturing(void* stream) const override {
    return cuda::IsCapturing(static_cast<cudaStream_t>(stream));
  }

  absl::Status Fill(const Pieces& batch, Address plan, void* stream) override {
    return cuda::OnDevice(
        ordinal_, [&] { cuda::FillRemotePlan(batch, plan, static_cast<cudaStream_t>(stream)); });
  }

  absl::Status Enqueue(const Exchange& exchange, void* any_stream) override {
    auto* const stream = static_cast<cudaStream_t>(any_stream);
    CUresult waits = CUDA_SUCCESS;
    WINNOW_RETURN_IF_ERROR(cuda::OnDevice(ordinal_, [&] {
      // There is one mailbox, so a call follows the one before it, also on another stream.
      const bool eager = exchange.ticket > 0;
      if (eager && std::exchange(latest_stream_, stream) != stream)
        cudaStreamWaitEvent(stream, latest_);
      cuda::Post(exchange, stream);
      if (cudaPeekAtLastError() != cudaSuccess) return;
      waits = PostAndWait(*exchange.mailbox, stream);
      if (waits == CUDA_SUCCESS) cuda::Collect(exchange, stream);
      if (eager) cudaEventRecord(latest_, stream);
    }));
    if (waits == CUDA_SUCCESS) return absl::OkStatus();
    return absl::InternalError(
        absl::StrCat("cuda:", ordinal_, " cannot wait for the host: driver error ", waits));
  }

  absl::Status Synchronize() override {
    return cuda::OnDevice(ordinal_, [] { cudaDeviceSynchronize(); });
  }

 private:
  // A kernel that spun instead would keep the GPU from a server in another process. The write comes
  // after all that the stream has written before it.
  CUresult PostAndWait(Mailbox& mailbox, cudaStream_t stream) const {
    if (run_operations_ == nullptr) return CUDA_ERROR_NOT_SUPPORTED;
    std::array<CUstreamBatchMemOpParams, 2> operations = {};
    auto& post = operations[0].writeValue;
    post.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
    post.address = reinterpret_cast<CUdeviceptr>(&mailbox.posted);
    post.value = 1;
    auto& wait = operations[1].waitValue;
    wait.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
    wait.address = reinterpret_cast<CUdeviceptr>(&mailbox.wake);
    wait.value = 1;
    wait.flags = CU_STREAM_WAIT_VALUE_GEQ;
    return run_operations_(stream, operations.size(), operations.data(), 0);
  }

  int ordinal_;
  std::string uuid_;
  PFN_cuStreamBatchMemOp_v11070 run_operations_ = nullptr;
  cudaEvent_t latest_ = nullptr;  // It follows the latest call that is in no graph.
  std::optional<cudaStream_t> latest_stream_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RelayDevice>> OpenGpu(int ordinal) {
  WINNOW_RETURN_IF_ERROR(CudaKernels(ordinal).status());
  auto device = std::make_unique<CudaRelayDevice>(ordinal);
  WINNOW_RETURN_IF_ERROR(device->Open());
  return device;
}

}  // namespace winnow::paged::remote
