#include "server/rpc/stream.h"

#include "server/rpc/services.h"
#include "winnow/spin.h"

namespace winnow {
namespace {

constexpr auto kNever = std::chrono::system_clock::time_point::max();

}  // namespace

GrpcStream::GrpcStream(Engine& engine, Service& service, Poller& poller)
    : engine_(engine), poller_(poller) {
  context_.AsyncNotifyWhenDone(&ended_);
  service.RequestSession(&context_, &frames_, &queue_, &poller.queue(), this);
}

GrpcStream::~GrpcStream() {
  queue_.Shutdown();
  while (Next(kNever)) {
  }
}

void GrpcStream::Serve() {
  // The engine asks only while this thread waits for it, with no operation under way.
  const auto cancelled = [this] {
    Next({});
    return ended_;
  };
  ServeSession(engine_, *this, {.cancelled = cancelled, .client = ClientOf(context_)});
  frames_.Finish(grpc::Status::OK, this);
  while (!succeeded_ || !ended_) Next(kNever);
}

bool GrpcStream::Read(v1::SessionRequest& request) {
  grpc::ByteBuffer frame;
  frames_.Read(&frame, this);
  filled_ = 0;
  const auto fill = [this](size_t bytes) {
    filled_ = bytes;
    return Memory();
  };
  if (!Await() || !wire::Unframe(frame, request, fill)) return false;
  if (request.has_output_offset()) Memory();
  return true;
}

bool GrpcStream::Write(v1::SessionResponse& response) {
  grpc::Slice payload;
  if (const v1::Tensor* output = wire::OutputOf(response); output && output->has_offset()) {
    payload = grpc::Slice(Memory() + output->offset(), *wire::ExpectedBytes(*output, "output"));
  }
  frames_.Write(wire::Frame(response, payload), this);
  return Await();
}

Region GrpcStream::region() {
  return memory_ == nullptr ? Region() : Region{memory_->bytes, pinned_.get(), filled_};
}

std::byte* GrpcStream::Memory() {
  if (memory_ == nullptr) {
    memory_ = std::make_unique<Pages>();
    pinned_ = engine_.Pin(memory_->bytes).value_or(nullptr);
  }
  return memory_->bytes.data();
}

bool GrpcStream::Next(std::chrono::system_clock::time_point deadline) {
  void* tag = nullptr;
  bool ok = false;
  if (queue_.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;
  if (tag == &ended_) {
    ended_ = true;
  } else {
    succeeded_ = ok;
  }
  return true;
}

bool GrpcStream::Await() {
  SpinUntil([this] {
    if (Next({})) return succeeded_.has_value();
    poller_.Poll();
    return Next({}) && succeeded_;
  });
  while (!succeeded_) Next(kNever);
  return *std::exchange(succeeded_, {});
}

}  // namespace winnow
