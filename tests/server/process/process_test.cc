// What becomes of the process when its device fails.
#include "server/process.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <iostream>
#include <thread>

#include "grpc/health/v1/health.grpc.pb.h"
#include "grpcpp/grpcpp.h"
#include "server/metrics/log.h"
#include "tests/support/wrapped_backend.h"
#include "winnow/v1/operators.grpc.pb.h"

namespace winnow {
namespace {

class FailingBackend final : public WrappedBackend {
  absl::StatusOr<std::optional<double>> Collect() override {
    return absl::InternalError("on fire");
  }
};

class HangingBackend final : public WrappedBackend {
  absl::StatusOr<std::optional<double>> Collect() override { return std::nullopt; }
};

// Has a kernel touch an address that is not mapped, which spoils a CUDA context for good.
class StrayBackend final : public WrappedBackend {
 public:
  using WrappedBackend::WrappedBackend;
  absl::Status Start(const LaunchParams& params) override {
    const Copy stray = {.from = nullptr, .to = nullptr, .bytes = 256};
    LaunchParams spoilt = params;
    spoilt.copies = {&stray, 1};
    return WrappedBackend::Start(spoilt);
  }
};

// Prints each state of the server's liveness, and starts a launch after the first.
void Witness(const std::string& address) {
  using grpc::health::v1::HealthCheckResponse;
  const auto channel = grpc::CreateChannel(address, grpc::InsecureChannelCredentials());
  const auto health = grpc::health::v1::Health::NewStub(channel);
  grpc::ClientContext context;
  context.set_wait_for_ready(true);
  grpc::health::v1::HealthCheckRequest request;
  request.set_service("liveness");
  const auto states = health->Watch(&context, request);
  const auto launch = [&] {
    v1::SoftmaxRequest softmax;
    softmax.mutable_x()->set_dtype(v1::D_TYPE_FLOAT32);
    softmax.mutable_x()->add_shape(1);
    softmax.mutable_x()->set_data("four");
    grpc::ClientContext call;
    v1::SoftmaxResponse reply;
    v1::OperatorsService::NewStub(channel)->Softmax(&call, softmax, &reply);
  };
  std::jthread launcher;
  for (HealthCheckResponse state; states->Read(&state);) {
    std::cerr << "is " + HealthCheckResponse::ServingStatus_Name(state.status()) + "\n";
    if (!launcher.joinable()) launcher = std::jthread(launch);
  }
}

void ServeOneCall(std::unique_ptr<Backend> backend) {
  BlockStopSignals();
  StartLog("text").IgnoreError();
  const std::string address = "unix:" + testing::TempDir() + "winnow-" + std::to_string(getpid());
  const std::jthread witness(Witness, address);
  std::cerr << Serve(std::move(backend),
                     {.engine = {.memory_bytes = 64 << 20, .launch_timeout = Seconds(2)},
                      .rpc = {.address = address},
                      .metrics_address = ""});
}

class ProcessDeathTest : public testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  static auto Says(const char* cause) {
    using testing::ContainsRegex;
    return testing::AllOf(ContainsRegex("is SERVING.*is NOT_SERVING"),
                          ContainsRegex(std::string("critical.*") + cause));
  }
};

TEST_F(ProcessDeathTest, AFailedDevice) {
  EXPECT_EXIT(ServeOneCall(std::make_unique<FailingBackend>()), testing::ExitedWithCode(1),
              Says("on fire"));
}

TEST_F(ProcessDeathTest, AHungLaunch) {
  EXPECT_EXIT(ServeOneCall(std::make_unique<HangingBackend>()), testing::ExitedWithCode(1),
              Says("a launch has hung"));
}

TEST_F(ProcessDeathTest, AStickyCudaError) {
  auto gpu = CreateCudaBackend(0);
  if (!gpu.ok()) GTEST_SKIP() << gpu.status();
  EXPECT_EXIT(ServeOneCall(std::make_unique<StrayBackend>(*std::move(gpu))),
              testing::ExitedWithCode(1), Says("illegal memory access"));
}

}  // namespace
}  // namespace winnow
