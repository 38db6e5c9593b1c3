// Stores a prompt, then decodes with sparse attention: winnow-example [ADDRESS]
#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>

#include "winnow/client.h"

namespace {

constexpr int kLayers = 2;
constexpr int kQueryHeads = 8;
constexpr int kKvHeads = 2;
constexpr int kDim = 64;
constexpr int kPromptTokens = 20'000;

// Stands in for a model.
class Activations {
 public:
  Activations(int64_t tokens, int64_t heads)
      : shape_{tokens, heads, kDim}, values_(tokens * heads * kDim) {
    static std::mt19937 random(std::random_device{}());
    std::normal_distribution<float> normal;
    std::ranges::generate(values_, [&] { return normal(random); });
  }

  winnow::TensorView view() const { return {values_.data(), winnow::DType::kFloat32, shape_}; }

 private:
  winnow::Shape shape_;
  std::vector<float> values_;
};

absl::Status Decode(const std::string& address) {
  const auto client = winnow::Client::Connect(address);
  if (!client.ok()) return client.status();
  const auto cache = client->DeclareCache("example", {.layers = kLayers,
                                                      .kv_heads = kKvHeads,
                                                      .head_dim = kDim,
                                                      .dtype = winnow::DType::kFloat32});
  if (!cache.ok()) return cache.status();
  const auto sequence = cache->CreateSequence();
  if (!sequence.ok()) return sequence.status();

  for (int layer = 0; layer < kLayers; ++layer) {
    const std::vector<winnow::Item> batch = {{*sequence, layer, kPromptTokens}};
    const Activations k(kPromptTokens, kKvHeads);
    const Activations v(kPromptTokens, kKvHeads);
    if (absl::Status status = cache->Append(batch, k.view(), v.view()); !status.ok()) return status;
  }

  double share = 0;
  for (int step = 0; step < 8 * kLayers; ++step) {
    const std::vector<winnow::Item> batch = {{*sequence, step % kLayers}};
    const Activations q(1, kQueryHeads);
    const Activations k(1, kKvHeads);
    const Activations v(1, kKvHeads);
    const auto result = cache->Step(batch, q.view(), k.view(), v.view(),
                                    {.selection = winnow::Selection{.budget = 1024}});
    if (!result.ok()) return result.status();
    share = static_cast<double>(result->bytes_read) / static_cast<double>(result->dense_bytes);
  }

  const auto length = sequence->Length(0);
  if (!length.ok()) return length.status();
  std::cout << *length << " tokens; the last step read " << std::lround(100 * share)
            << "% of the cache\n";
  return sequence->Release();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = Decode(argc > 1 ? argv[1] : "127.0.0.1:50051");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
