// Attention over each query's own two keys, as a chain whose middle stays on the server.
#include <array>
#include <iostream>

#include "winnow/client.h"
#include "winnow/status_macros.h"

namespace {

absl::Status Run(const std::string& address) {
  WINNOW_ASSIGN_OR_RETURN(const winnow::Client client, winnow::Client::Connect(address));
  const winnow::Operators ops = client.ops();
  const winnow::Operators keeping = ops.Keeping();

  const std::array<float, 6> points = {1, 0, 0, 1, 1, 1};
  const std::array<int, 6> picks = {0, 2, 1, 2, 0, 1};
  WINNOW_ASSIGN_OR_RETURN(const winnow::Tensor x,
                          ops.Store({points.data(), winnow::DType::kFloat32, {3, 2}}));
  const winnow::TensorView topk = {picks.data(), winnow::DType::kInt32, {3, 2}};
  winnow::SparsePattern pattern;
  WINNOW_ASSIGN_OR_RETURN(pattern.handle, ops.StorePattern({.topk = topk}, /*keys=*/3));

  WINNOW_ASSIGN_OR_RETURN(const auto logits, keeping.SparseDotProduct(x.view(), x.view(), pattern));
  WINNOW_ASSIGN_OR_RETURN(const auto weights, keeping.Softmax(logits.view()));
  WINNOW_ASSIGN_OR_RETURN(const auto y,
                          ops.SparseWeightedAverage(weights.view(), x.view(), pattern));
  for (const float value : y.as<float>()) std::cout << value << '\n';
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = Run(argc > 1 ? argv[1] : "127.0.0.1:50051");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
