#include "server/rpc/gate.h"

#include <sys/stat.h>

#include "absl/hash/hash.h"
#include "server/engine/requests/check.h"
#include "server/session.h"
#include "winnow/address.h"
#include "winnow/read_file.h"
#include "winnow/wire.h"

namespace winnow {
namespace {

absl::Status CheckExposure(const RpcOptions& options) {
  if (!options.tokens.empty() || !options.tls_client_ca.empty() || options.allow_unauthenticated ||
      IsUnixAddress(options.address)) {
    return absl::OkStatus();
  }
  WINNOW_ASSIGN_OR_RETURN(const HostPort place, HostPort::Parse("listen", options.address));
  const std::set<std::string> numbers = Resolve(place.host);
  if (!numbers.empty() && std::ranges::all_of(numbers, IsLoopback)) return absl::OkStatus();
  return Invalid(
      "listen is %s, which is not loopback: that needs --tokens, --tls_client_ca or "
      "--allow_unauthenticated",
      Quote(options.address));
}

absl::string_view Metadata(const grpc::ServerContext& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Gate>> Gate::Create(Engine& engine, const RpcOptions& options) {
  WINNOW_RETURN_IF_ERROR(CheckRange("max_streams", options.max_streams, 1, 1 << 20));
  WINNOW_RETURN_IF_ERROR(CheckExposure(options));
  std::unique_ptr<Gate> gate(new Gate(engine, options));
  if (!options.tokens.empty()) WINNOW_RETURN_IF_ERROR(gate->LoadTokens());
  return gate;
}

Gate::Gate(Engine& engine, const RpcOptions& options)
    : engine_(engine),
      tokens_path_(options.tokens),
      streams_(engine, {"streams", "max_streams", options.max_streams}, SessionTable::kThreadBytes,
               &Observer::OnStreams),
      unary_calls_({"unary calls", "max_streams", options.max_streams}),
      control_calls_({"unary calls of control", "max_streams", options.max_streams}) {}

Gate::FileStamp Gate::StampOfTokens() const {
  struct stat file = {};
  if (stat(tokens_path_.c_str(), &file) != 0 || !S_ISREG(file.st_mode)) return {};
  return {static_cast<int64_t>(file.st_ino), file.st_size, file.st_ctim.tv_sec,
          file.st_ctim.tv_nsec};
}

absl::Status Gate::LoadTokens() {
  WINNOW_ASSIGN_OR_RETURN(const std::string text, ReadSetting("tokens", tokens_path_));
  absl::StatusOr<Tokens> tokens = Tokens::Parse(text);
  if (!tokens.ok()) return Invalid("tokens: %s: %s", tokens_path_, tokens.status().message());
  absl::MutexLock lock(&mutex_);
  tokens_.Replace(*std::move(tokens));
  return absl::OkStatus();
}

absl::StatusOr<bool> Gate::ReloadTokens() {
  const FileStamp now = StampOfTokens();
  // A file that is still being written would revoke the tokens that it has yet to get.
  if (std::exchange(last_seen_, now) != now || now == loaded_) return false;
  loaded_ = now;
  WINNOW_RETURN_IF_ERROR(LoadTokens());
  return true;
}

absl::StatusOr<CallOptions> Gate::Identify(const grpc::ServerContext& context) {
  CallOptions caller;
  if (!tokens_path_.empty()) {
    constexpr absl::string_view kScheme = "Bearer ";
    const absl::string_view given = Metadata(context, wire::kAuthorizationKey);
    if (!absl::StartsWithIgnoreCase(given, kScheme)) {
      return absl::UnauthenticatedError("this server needs a bearer token");
    }
    absl::ReaderMutexLock lock(&mutex_);
    const std::shared_ptr<const Tokens::Grant> grant = tokens_.Find(given.substr(kScheme.size()));
    if (grant == nullptr) return absl::UnauthenticatedError("the token is unknown");
    caller.identity = grant->identity;
    caller.revoked = {grant, &grant->revoked};
  }
  const absl::string_view name = Metadata(context, wire::kClientKey);
  caller.client =
      absl::HashOf(caller.identity.tenant, name.empty() ? context.peer() : std::string(name));
  return caller;
}

template <typename Admit>
auto Gate::CountRefusal(const std::string& method, const Admit& admit) {
  auto admitted = admit();
  if (!admitted.ok()) {
    engine_.options().observer->OnRequest(method, admitted.status().code(), Seconds(0));
  }
  return admitted;
}

absl::StatusOr<Gate::Stream> Gate::AdmitStream(const grpc::ServerContext& context) {
  return CountRefusal(kSessionMethod, [&]() -> absl::StatusOr<Stream> {
    Stream stream;
    WINNOW_ASSIGN_OR_RETURN(stream.caller, Identify(context));
    WINNOW_ASSIGN_OR_RETURN(stream.place, streams_.Take(stream.caller.identity));
    return stream;
  });
}

absl::StatusOr<Gate::UnaryCall> Gate::AdmitUnary(const grpc::ServerContext& context,
                                                 const std::string& method, bool control) {
  return CountRefusal(method, [&]() -> absl::StatusOr<UnaryCall> {
    UnaryCall call;
    WINNOW_ASSIGN_OR_RETURN(call.caller, Identify(context));
    const Identity& identity = call.caller.identity;
    WINNOW_ASSIGN_OR_RETURN(call.place, (control ? control_calls_ : unary_calls_).Take(identity));
    WINNOW_ASSIGN_OR_RETURN(
        call.thread_memory,
        engine_.host_memory().overhead.Take(identity, control ? 0 : SessionTable::kThreadBytes));
    return call;
  });
}

}  // namespace winnow
