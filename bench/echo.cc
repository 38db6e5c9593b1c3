// The least that a gRPC round trip through the GPU costs: a blocking stream of bare bytes, with a
// copy up, an empty kernel and a copy down. Prints the median in microseconds.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <iostream>
#include <vector>

#include "absl/flags/flag.h"
#include "grpcpp/grpcpp.h"
#include "server/device/transfer.h"
#include "winnow/flags.h"
#include "winnow/v1/session.grpc.pb.h"

ABSL_FLAG(std::string, address, "127.0.0.1:50052", "A free HOST:PORT, or unix:PATH.");
ABSL_FLAG(winnow::ByteSize, up, {12 << 10}, "A request's size.");
ABSL_FLAG(winnow::ByteSize, down, {8 << 10}, "A reply's size.");

namespace winnow {
namespace {

using Clock = std::chrono::steady_clock;

class Echo final : public v1::SessionService::Service {
  grpc::Status Session(
      grpc::ServerContext* /*context*/,
      grpc::ServerReaderWriter<v1::SessionResponse, v1::SessionRequest>* stream) override {
    const size_t up = absl::GetFlag(FLAGS_up).bytes;
    const size_t down = absl::GetFlag(FLAGS_down).bytes;
    char* host = nullptr;
    void* device = nullptr;
    cudaStream_t work = nullptr;
    cudaMallocHost(reinterpret_cast<void**>(&host), up + down);
    cudaMalloc(&device, up + down);
    cudaStreamCreate(&work);
    v1::SessionRequest request;
    v1::SessionResponse response;
    while (cudaGetLastError() == cudaSuccess && stream->Read(&request)) {
      request.chunk().data().copy(host, up);
      cudaMemcpyAsync(device, host, up, cudaMemcpyHostToDevice, work);
      cuda::Transfer({.ended = static_cast<uint64_t*>(device)}, {work, /*overlap=*/false});
      cudaMemcpyAsync(host, device, down, cudaMemcpyDeviceToHost, work);
      cudaStreamSynchronize(work);
      response.mutable_chunk()->mutable_data()->assign(host, down);
      stream->Write(response);
    }
    return grpc::Status::OK;
  }
};

void Serve() {
  Echo echo;
  grpc::ServerBuilder builder;
  builder.AddListeningPort(absl::GetFlag(FLAGS_address), grpc::InsecureServerCredentials());
  if (const auto server = builder.RegisterService(&echo).BuildAndStart()) server->Wait();
}

bool Measure() {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  const auto channel = grpc::CreateCustomChannel(absl::GetFlag(FLAGS_address),
                                                 grpc::InsecureChannelCredentials(), arguments);
  channel->WaitForConnected(std::chrono::system_clock::now() + std::chrono::seconds(10));
  grpc::ClientContext context;
  const auto stream = v1::SessionService::Stub(channel).Session(&context);
  v1::SessionRequest request;
  request.mutable_chunk()->mutable_data()->resize(absl::GetFlag(FLAGS_up).bytes, 'x');
  v1::SessionResponse response;
  std::vector<std::chrono::duration<double, std::micro>> times(3000);
  for (auto& time : times) {
    const Clock::time_point start = Clock::now();
    if (!stream->Write(request) || !stream->Read(&response)) return false;
    time = Clock::now() - start;
  }
  std::ranges::sort(times);
  std::cout << times[times.size() / 2].count() << '\n';
  return true;
}

}  // namespace
}  // namespace winnow

int main(int argc, char** argv) {
  winnow::ParseFlags(argc, argv, "echo", "Times a bare gRPC round trip through the GPU.");
  const pid_t server = fork();
  if (server == 0) winnow::Serve();
  if (server <= 0) return EXIT_FAILURE;
  const bool measured = winnow::Measure();
  kill(server, SIGKILL);
  waitpid(server, nullptr, 0);
  return measured ? EXIT_SUCCESS : EXIT_FAILURE;
}
