// A libFuzzer target over all that a client controls: a session's calls with their offsets into the
// region, the counters and ring of a lane, and gRPC's frames.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <iostream>

#include "server/session.h"
#include "tests/server/fuzz/script.h"
#include "winnow/framing.h"
#include "winnow/lane_end.h"

namespace winnow::fuzz {
namespace {

// The first calls make what the others refer to.
constexpr size_t kOpeningCalls = 8;
constexpr size_t kMostCalls = kOpeningCalls + 12;
constexpr int64_t kMiB = 1 << 20;

void Require(bool condition, const std::string& otherwise) {
  if (condition) return;
  std::cerr << otherwise << '\n';
  std::abort();
}

class ScriptedStream final : public SessionStream {
 public:
  // With no bytes, it makes every valid call as it stands, and each must succeed.
  explicit ScriptedStream(Bytes& bytes) : bytes_(bytes), rehearsal_(bytes.empty()) {}

  bool Read(v1::SessionRequest& request) override {
    const auto& calls = ValidCalls();
    const bool in_order = rehearsal_ || made_ < kOpeningCalls;
    if (rehearsal_ ? made_ == calls.size() : !in_order && (bytes_.empty() || made_ == kMostCalls))
      return false;
    request = calls[in_order ? made_ : bytes_.Byte() % calls.size()];
    ++made_;
    // A broken opening fails all that follows, so it is changed less often.
    const int changes = in_order ? bytes_.Below(24) - 20 : bytes_.Below(4);
    for (int i = 0; i < changes; ++i) Mutate(request, bytes_);
    Complete(request, handles_);
    return true;
  }

  bool Write(v1::SessionResponse& response) override {
    if (response.has_error()) {
      const absl::Status status = wire::FromError(response.error());
      Require(!rehearsal_ && !absl::IsInternal(status),
              absl::StrCat("call ", made_, ": ", status.ToString()));
    }
    CollectHandles(response, handles_);
    return true;
  }

  Region region() override { return {region_, region_.data(), region_.size() / 2}; }

 private:
  Bytes& bytes_;
  bool rehearsal_;
  size_t made_ = 0;
  std::vector<std::string> handles_;
  // On the heap, where AddressSanitizer guards its ends.
  std::vector<std::byte> region_ = std::vector<std::byte>(4096, std::byte{60});
};

void FuzzSession(Bytes bytes) {
  // A stopped clock makes each input repeatable.
  std::atomic<Clock::time_point> now;
  const auto engine = *Engine::Create(CreateCpuBackend(), {.memory_bytes = 16 * kMiB,
                                                           .host_memory_bytes = 4 * kMiB,
                                                           .workspace_bytes = 16 * kMiB,
                                                           .max_request_bytes = 4 * kMiB,
                                                           .max_batch = 16,
                                                           .max_overhead_bytes = 64 * kMiB,
                                                           .now = [&] { return now.load(); }});
  ScriptedStream stream(bytes);
  SessionTable sessions(*engine, {"sessions", "", 1}, 0, &Observer::OnStreams);
  ServeSession(*engine, stream, **sessions.Take({}), {});
  now = now.load() + std::chrono::days(2);
  engine->ExpireLeases();
  const Usage usage = engine->usage();
  Require(usage.device.pages + usage.host.pages + usage.sequences + usage.stored +
                  usage.allocated_bytes ==
              0,
          "something outlived its lease");
}

// The client has written what it liked, and gone.
void FuzzLane(Bytes bytes) {
  const wire::Descriptor memory(memfd_create("lane", 0));
  std::array<int, 2> ends{};
  Require(ftruncate(memory.get(), lane::kRegionOffset) == 0 &&
              socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0,
          "cannot make a lane");
  const wire::Descriptor socket(ends[0]);
  close(ends[1]);
  const auto end = *wire::LaneEnd::Map(wire::LaneEnd::Side::kServer, socket.get(), memory.get());
  auto& header = *reinterpret_cast<lane::Header*>(end->region().data() - lane::kRegionOffset);
  v1::SessionRequest request;
  absl::Status status;
  for (uint64_t written = 0; status.ok() && !bytes.empty();) {
    for (int count = bytes.Byte(); count > 0; --count) {
      header.requests.ring[written++ % lane::kRingBytes] = static_cast<char>(bytes.Byte());
    }
    header.requests.written.value = written + bytes.Number();
    header.replies.read.value = bytes.Number();
    header.requests.writer_asleep.value = bytes.Byte();
    status = end->Receive(request, 4 * kMiB, nullptr);
    // The reply may be longer than the ring.
    request.mutable_payload()->resize(bytes.Number() % kMiB);
    if (status.ok()) status = end->Send(request, nullptr);
  }
}

void FuzzFrame(Bytes bytes) {
  const grpc::Slice slice(bytes.rest().data(), bytes.rest().size());
  grpc::ByteBuffer frame(&slice, 1);
  v1::SessionRequest request;
  std::vector<std::byte> region;
  wire::Unframe(frame, request, [&](size_t size) {
    Require(size <= wire::kStreamRegionBytes, "a payload is larger than the region");
    region = std::vector<std::byte>(size);
    return region.data();
  });
}

}  // namespace

// libFuzzer starts with the empty input.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Bytes bytes({data, size});
  const int choice = bytes.Below(8);
  (choice == 7 ? FuzzFrame : choice == 6 ? FuzzLane : FuzzSession)(bytes);
  return 0;
}

}  // namespace winnow::fuzz
