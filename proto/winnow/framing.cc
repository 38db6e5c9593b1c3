#include "winnow/framing.h"

#include <array>

#include "google/protobuf/io/coded_stream.h"
#include "grpcpp/support/proto_buffer_reader.h"

namespace winnow::wire {
namespace {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

constexpr int kPayloadField = v1::SessionRequest::kPayloadFieldNumber;
static_assert(kPayloadField == v1::SessionResponse::kPayloadFieldNumber && kPayloadField < 16);
constexpr uint8_t kPayloadTag = kPayloadField << 3 | 2;  // A length follows.

}  // namespace

// Fields may come in any order.
grpc::ByteBuffer Frame(const Message& message, const grpc::Slice& payload) {
  std::array<uint8_t, 6> prefix = {kPayloadTag};
  const uint8_t* end = CodedOutputStream::WriteVarint32ToArray(payload.size(), &prefix[1]);
  const grpc::Slice rest(message.ByteSizeLong());
  message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(rest.begin()));
  if (payload.size() == 0) return {&rest, 1};
  const std::array slices = {grpc::Slice(prefix.data(), end - prefix.data()), payload, rest};
  return {slices.data(), slices.size()};
}

bool Unframe(grpc::ByteBuffer& frame, v1::SessionRequest& request,
             absl::FunctionRef<std::byte*(size_t)> region) {
  grpc::ProtoBufferReader reader(&frame);
  CodedInputStream input(&reader);
  request.Clear();
  if (int size = 0; input.ExpectTag(kPayloadTag)) {
    if (!input.ReadVarintSizeAsInt(&size)) return false;
    const bool read = std::cmp_less_equal(size, kStreamRegionBytes)
                          ? input.ReadRaw(region(size), size)
                          : input.ReadString(request.mutable_payload(), size);
    if (!read) return false;
  }
  if (!request.MergeFromCodedStream(&input) || !input.ConsumedEntireMessage()) return false;
  if (const std::string& payload = request.payload();
      !payload.empty() && payload.size() <= kStreamRegionBytes) {
    payload.copy(reinterpret_cast<char*>(region(payload.size())), payload.size());
    request.clear_payload();
  }
  return true;
}

}  // namespace winnow::wire
