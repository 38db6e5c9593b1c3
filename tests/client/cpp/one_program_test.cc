// The client and the server in one program, which they can share only if they share no name.
// The engine's headers are here for the compiler to check that.
#include <gtest/gtest.h>

#include "server/engine/admin.h"
#include "server/engine/attention/query_stager.h"
#include "server/engine/sequences/attention.h"
#include "server/engine/sequences/caches.h"
#include "server/engine/sequences/partial_append.h"
#include "server/engine/sequences/reads.h"
#include "server/engine/sequences/sequence_writer.h"
#include "server/process.h"
#include "server/rpc/server.h"
#include "winnow/client.h"

namespace winnow {
namespace {

TEST(OneProgramTest, AClientUsesTheServerBesideIt) {
  const auto engine = *Engine::Create(CreateCpuBackend(), {.memory_bytes = 64 << 20});
  const auto server = *RpcServer::Start(*engine, nullptr, {.address = "127.0.0.1:0"});

  const Client client = *Client::Connect(server->address());
  const Cache cache = *client.DeclareCache(
      "c", {.layers = 1, .kv_heads = 1, .head_dim = 8, .dtype = DType::kFloat32});
  const Sequence sequence = *cache.CreateSequence();
  const std::vector<float> numbers = {1, 2, 3, 4, 5, 6, 7, 8};
  const TensorView token = {.data = numbers.data(), .shape = {1, 1, 8}};
  const absl::StatusOr<AttentionResult> result =
      cache.Step(std::vector<Item>{{sequence}}, token, token, token);

  ASSERT_TRUE(result.ok()) << result.status();
  const std::span<const float> output = result->output.as<float>();
  EXPECT_EQ(std::vector(output.begin(), output.end()), numbers);
  EXPECT_EQ(engine->usage().sequences, 1);
  EXPECT_TRUE(sequence.Release().ok());
  EXPECT_EQ(engine->usage().sequences, 0);
}

}  // namespace
}  // namespace winnow
