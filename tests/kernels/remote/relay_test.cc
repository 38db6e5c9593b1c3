// A GPU's calls on remote pages, with a real server and a simulated GPU. test_graphs.py has
// the same for a real one.
#include "kernels/paged/remote/relay.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "server/rpc/server.h"
#include "tests/kernels/remote/simulated_gpu.h"
#include "tests/support/wrapped_backend.h"
#include "winnow/client.h"
#include "winnow/paged.h"

namespace winnow::paged::remote {
namespace {

using testing::Each;
using testing::IsNan;

constexpr int kGpu = 0;
constexpr int kDim = 16;
constexpr int kLayers = 3;
constexpr int kSequences = 2;
constexpr int kWidth = 4;
constexpr int kPages = kSequences * kWidth;
constexpr PageSpec kLayer = {.kv_heads = 1, .head_dim = kDim, .dtype = DType::kFloat32};
constexpr PlanOptions kOptions = {
    .sequences = kSequences, .most_pages = kWidth, .q_heads = 1, .selection = {.budget = 128}};

// It can hold its launches up, and claims to be on the simulated GPU.
class StallingBackend final : public WrappedBackend {
 public:
  explicit StallingBackend(const std::atomic<bool>& stalled) : stalled_(stalled) {}

  std::string gpu_uuid() const override { return SimulatedGpu::kUuid; }
  absl::StatusOr<std::optional<double>> Collect() override {
    return stalled_ ? std::nullopt : WrappedBackend::Collect();
  }

 private:
  const std::atomic<bool>& stalled_;
};

const std::atomic<bool> kNever = false;

// The pages' client takes this for its GPU, unless it has one.
void Simulate(const RemotePages& pages, SimulatedStream& stream, std::atomic<int>& calls_in_lane) {
  const auto make = [&](std::unique_ptr<PageSession> session) {
    return StreamRelay::Create(std::make_unique<SimulatedGpu>(stream, calls_in_lane),
                               std::move(session), pages.gpu_uuid);
  };
  EXPECT_TRUE(pages.RelayFor(kGpu, make).ok());
}

// A token for each sequence, through layers of which each takes the last one's output as its q, k
// and v.
struct Model {
  Model(int on, std::vector<Pages> pages) : device(on), layers(std::move(pages)) {
    std::iota(table.rbegin(), table.rend(), 0);
  }

  template <typename T>
  Array View(std::vector<T>& data, DType dtype, const Array::Sizes& shape) const {
    return {data.data(), dtype, device, shape};
  }
  Array Bytes(std::vector<std::byte>& data) const {
    return View(data, DType::kUInt8, {std::ssize(data)});
  }

  void Forward() {
    const Plan plan = *Plan::Create(layers[0], kOptions, Bytes(plan_memory));
    ASSERT_TRUE(plan.Fill({View(table, DType::kInt32, {kSequences, kWidth}),
                           View(lengths, DType::kInt32, {kSequences}),
                           View(starts, DType::kInt32, {kSequences + 1})})
                    .ok());
    workspace.resize(plan.WorkspaceBytes(kSequences));
    for (int layer = 0; layer < kLayers; ++layer) {
      const Array x = View(states[layer], DType::kFloat32, {kSequences, 1, kDim});
      const Array y = View(states[layer + 1], DType::kFloat32, x.shape);
      const absl::Status status =
          Step(plan, layers[layer], {x, x}, {x, y, Bytes(workspace), layer});
      ASSERT_TRUE(status.ok()) << status;
    }
  }
  void NextToken() {
    std::mt19937 random(lengths[0]++);
    lengths[1] = lengths[0];
    for (float& x : states[0]) x = std::normal_distribution<float>()(random);
  }
  const std::vector<float>& output() const { return states.back(); }

  int device;
  std::vector<Pages> layers;
  std::vector<int> table = std::vector<int>(kPages);
  std::vector<int> lengths = {0, 0};
  std::vector<int> starts = {0, 1, 2};
  std::vector<std::vector<float>> states{kLayers + 1, std::vector<float>(kSequences * kDim)};
  std::vector<std::byte> plan_memory = std::vector<std::byte>(Plan::Bytes(kOptions));
  std::vector<std::byte> workspace;
};

class RelayTest : public testing::TestWithParam<bool> {
 protected:
  RelayTest() {
    client_ = *Client::Connect(
        server_->address(),
        {.timeout = Seconds(2), .retry_for = Seconds(0.2), .shared_memory = on_lane()});
    std::vector<Pages> remote;
    std::vector<Pages> local;
    for (std::vector<std::byte>& memory : local_memory_) {
      const std::shared_ptr<RemotePages> pages =
          *client_->AllocatePages(kLayer, kPages, std::nullopt);
      remote.emplace_back(pages);
      handles_.push_back(pages->handle);
      Simulate(*pages, stream_, calls_in_lane_);
      memory.resize(*Pages::Bytes(kLayer, kPages));
      local.push_back(*Pages::Allocate(kLayer, kPages,
                                       {memory.data(), DType::kUInt8, kCpu, {std::ssize(memory)}},
                                       std::nullopt));
    }
    model_.layers = std::move(remote);
    twin_.layers = std::move(local);
    graph_ = stream_.Capture([this] { model_.Forward(); });
  }

  static bool on_lane() { return GetParam(); }

  void Replay() {
    stream_.Replay(graph_);
    stream_.Synchronize();
  }
  void DecodeAndCompare(int tokens) {
    for (int i = 0; i < tokens; ++i) {
      twin_.NextToken();
      twin_.Forward();
      model_.NextToken();
      Replay();
      ASSERT_THAT(model_.output(), testing::Pointwise(testing::FloatNear(1e-5), twin_.output()));
    }
    ASSERT_TRUE(client_->Check().ok());
  }

  std::atomic<bool> stalled_ = false;
  const std::unique_ptr<Engine> engine_ =
      *Engine::Create(std::make_unique<StallingBackend>(stalled_), {.memory_bytes = 64 << 20});
  std::unique_ptr<LaneServer> lanes_ = *LaneServer::Start(*engine_, {.region_bytes = 4 << 20});
  std::unique_ptr<RpcServer> server_ =
      *RpcServer::Start(*engine_, lanes_.get(), {.address = "127.0.0.1:0"});
  SimulatedStream stream_;
  std::atomic<int> calls_in_lane_ = 0;
  std::optional<Client> client_;
  std::vector<std::string> handles_;
  std::array<std::vector<std::byte>, kLayers> local_memory_;
  Model model_{kGpu, {}};
  Model twin_{kCpu, {}};
  SimulatedStream::Graph graph_;
};

TEST_P(RelayTest, AReplayedGraphGivesWhatLocalPagesDo) {
  DecodeAndCompare(200);
  EXPECT_EQ(calls_in_lane_, on_lane() ? 200 * kLayers : 0);
}

TEST_P(RelayTest, AfterAStallNothingIsWrittenUntilTheErrorIsChecked) {
  DecodeAndCompare(70);
  stalled_ = true;
  model_.NextToken();
  Replay();
  EXPECT_THAT(model_.output(), Each(IsNan()));
  stalled_ = false;

  // It would write NaN over tokens that are read again below.
  const int in_lane = calls_in_lane_;
  model_.lengths = {5, 5};
  std::ranges::fill(model_.states[0], NAN);
  stream_.Enqueue([] { std::this_thread::sleep_for(std::chrono::milliseconds(100)); });
  stream_.Replay(graph_);
  EXPECT_EQ(client_->Check().code(), absl::StatusCode::kDeadlineExceeded);
  EXPECT_THAT(model_.output(), Each(IsNan()));

  model_.lengths = twin_.lengths;
  DecodeAndCompare(70);
  EXPECT_EQ(calls_in_lane_, in_lane);
}

TEST_P(RelayTest, AServerThatGoesInTheMiddleOfAGraphGivesNanAndAnError) {
  DecodeAndCompare(3);
  SimulatedStream::Graph interrupted = graph_;
  interrupted.insert(interrupted.begin() + 2, [this] {
    server_ = nullptr;
    lanes_ = nullptr;
  });
  model_.NextToken();
  stream_.Replay(interrupted);
  stream_.Synchronize();
  EXPECT_FALSE(std::isnan(model_.states[1][0]));
  EXPECT_THAT(model_.states[2], Each(IsNan()));
  EXPECT_THAT(model_.output(), Each(IsNan()));
  EXPECT_TRUE(IsNodeLost(client_->Check()));
  EXPECT_TRUE(client_->Check().ok());
}

TEST_P(RelayTest, ARefusalIsReportedInItsOwnWords) {
  auto release = std::make_unique<ImmediateJob>([this](State& /*state*/, Tenant& tenant) {
    tenant.handles.Remove(handles_[1]);
    return absl::OkStatus();
  });
  ASSERT_TRUE(engine_->scheduler().Run(std::move(release), {}, {}).ok());
  model_.NextToken();
  Replay();
  EXPECT_THAT(model_.output(), Each(IsNan()));
  EXPECT_THAT(client_->Check().ToString(), testing::StartsWith("NOT_FOUND: pages lost"));
}

TEST_P(RelayTest, CallsThatAreEnqueuedOutliveTheirPagesAndTheirClient) {
  twin_.NextToken();
  twin_.Forward();
  model_.NextToken();
  stream_.Enqueue([] { std::this_thread::sleep_for(std::chrono::milliseconds(200)); });
  model_.Forward();
  model_.layers.clear();
  client_.reset();
  EXPECT_THAT(model_.output(), testing::Pointwise(testing::FloatNear(1e-5), twin_.output()));
  EXPECT_EQ(engine_->usage().allocated_bytes, 0);

  Replay();
  EXPECT_THAT(model_.output(), Each(IsNan()));
}

TEST(SharedGpuDeathTest, IsWarnedOfOnce) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto open_twice = [] {
    const auto engine =
        *Engine::Create(std::make_unique<StallingBackend>(kNever), {.memory_bytes = 64 << 20});
    const auto server = *RpcServer::Start(*engine, nullptr, {.address = "127.0.0.1:0"});
    SimulatedStream stream;
    std::atomic<int> unused;
    for (int i = 0; i < 2; ++i) {
      Simulate(**Client::Connect(server->address())->AllocatePages(kLayer, 1, std::nullopt), stream,
               unused);
    }
    std::_Exit(0);
  };
  EXPECT_EXIT(open_twice(), testing::ExitedWithCode(0),
              testing::MatchesRegex(
                  "Winnow: the server is on this process's own GPU[^\n]*paged.allocate[^\n]*\n"));
}

INSTANTIATE_TEST_SUITE_P(Transports, RelayTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "Lane" : "Grpc"; });

}  // namespace
}  // namespace winnow::paged::remote
