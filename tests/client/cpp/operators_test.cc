// The operators' calls that only C++ has. tests/server/engine/operators has their results.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "files/safetensors.h"
#include "server/rpc/server.h"
#include "winnow/client.h"

namespace winnow {
namespace {

TEST(OperatorsTest, AClusteredProductTakesTheKeysOfEachQuerysGroup) {
  const auto engine = *Engine::Create(CreateCpuBackend(), {.memory_bytes = 64 << 20});
  const auto server = *RpcServer::Start(*engine, nullptr, {.address = "127.0.0.1:0"});
  const Operators ops = Client::Connect(server->address())->ops();

  const std::vector<float> q = {1, 0, 0, 2, 3, 3};
  const std::vector<float> k = {1, 2, 3, 4, 5, 6};
  const std::vector<int> topk = {0, 2, 1, 0};
  const std::vector<int> groups = {1, 0, 7};  // The last query is in no group.
  const absl::StatusOr<Tensor> products = ops.ClusteredSparseDotProduct(
      {q.data(), DType::kFloat32, {3, 2}}, {k.data(), DType::kFloat32, {3, 2}},
      {topk.data(), DType::kInt32, {2, 2}}, {groups.data(), DType::kInt32, {3}});

  ASSERT_TRUE(products.ok()) << products.status();
  EXPECT_THAT(products->shape, testing::ElementsAre(3, 2));
  const std::span<const float> values = products->as<float>();
  EXPECT_THAT(std::vector(values.begin(), values.end()), testing::ElementsAre(3, 1, 4, 12, 0, 0));
}

TEST(SafetensorsTest, NamesAndMetadataMayHoldAnyText) {
  const std::string path = testing::TempDir() + "escaped.safetensors";
  const std::string odd = "a \"quote\", a \\ and a\nline";
  ASSERT_TRUE(
      client::SaveSafetensors(path, {{odd, odd}}, {{odd, {DType::kUInt8, {2}, "ab"}}}).ok());
  const absl::StatusOr<client::SafetensorsFile> file = client::SafetensorsFile::Open(path);
  ASSERT_TRUE(file.ok()) << file.status();
  EXPECT_EQ(file->metadata.at(odd), odd);
  EXPECT_EQ(file->Read(file->entries.at(odd))->bytes, "ab");
}

}  // namespace
}  // namespace winnow
