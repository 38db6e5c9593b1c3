// Using a GPU from a thread that is the caller's.
#pragma once

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace winnow::cuda {

// The current device belongs to the caller's thread, and is left as it was found.
template <typename Body>
absl::Status OnDevice(int ordinal, const Body& body) {
  int current = ordinal;
  cudaGetDevice(&current);
  if (current == ordinal || cudaSetDevice(ordinal) == cudaSuccess) body();
  if (current != ordinal) cudaSetDevice(current);
  const cudaError_t error = cudaGetLastError();
  if (error == cudaSuccess || error == cudaErrorNotReady) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("cuda:", ordinal, " failed: ", cudaGetErrorString(error)));
}

inline bool IsCapturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  cudaStreamIsCapturing(stream, &status);
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace winnow::cuda
