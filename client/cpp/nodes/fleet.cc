#include "nodes/fleet.h"

#include <deque>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "winnow/address.h"
#include "winnow/status.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

constexpr std::chrono::seconds kNamesLast(2);

// With a scheme of gRPC's own, it is passed on as it is.
bool HasScheme(const std::string& address) {
  return IsUnixAddress(address) || absl::StartsWith(address, "dns:/") ||
         absl::StartsWith(address, "ipv4:") || absl::StartsWith(address, "ipv6:");
}

// As opposed to a number, or localhost.
bool IsName(const std::string& host) {
  return !absl::StrContains(host, ':') && std::ranges::any_of(host, absl::ascii_isalpha) &&
         host != "localhost";
}

// A node may have an address of each family, so only one family counts.
std::vector<std::string> AddressesOf(const HostPort& name) {
  std::set<std::string> numbers = Resolve(name.host, AF_INET);
  if (numbers.empty()) numbers = Resolve(name.host, AF_INET6);
  std::vector<std::string> addresses;
  addresses.reserve(numbers.size());
  for (const std::string& number : numbers) {
    addresses.push_back(HostPort{number, name.port}.ToString());
  }
  return addresses;
}

bool Unreached(const Answer& answer) {
  return IsNodeLost(answer.reply.status()) || absl::IsDeadlineExceeded(answer.reply.status());
}

}  // namespace

absl::StatusOr<std::shared_ptr<Fleet>> Fleet::Create(const std::vector<std::string>& addresses,
                                                     ClientOptions options) {
  if (addresses.empty()) return absl::InvalidArgumentError("there is no address, and must be one");
  WINNOW_RETURN_IF_ERROR(CheckNotForked());
  ForbidUseAfterFork();
  WINNOW_ASSIGN_OR_RETURN(Credentials credentials, CredentialsFor(options));
  std::vector<Source> sources;
  sources.reserve(addresses.size());
  for (const std::string& address : addresses) {
    Source& source = sources.emplace_back(Source{.addresses = {address}});
    if (HasScheme(address)) continue;
    WINNOW_ASSIGN_OR_RETURN(const HostPort place, HostPort::Parse("address", address));
    if (IsName(place.host)) source.name = place;
    source.bypasses_proxy = BypassesProxy(place.host);
  }
  return std::shared_ptr<Fleet>(
      new Fleet(std::move(sources), std::move(options), std::move(credentials)));
}

Fleet::Fleet(std::vector<Source> sources, ClientOptions options, Credentials credentials)
    : fixed_(sources.size() == 1 && !sources[0].name),
      options_(std::move(options)),
      credentials_(std::move(credentials)),
      sources_(std::move(sources)) {
  home_ = nodes().front();
}

std::vector<std::shared_ptr<Server>> Fleet::nodes() {
  absl::MutexLock lock(&mutex_);
  if (!sources_.empty() && !closed_ && Clock::now() >= stale_at_ && CheckNotForked().ok()) Update();
  return nodes_;
}

void Fleet::Update() {
  std::vector<std::shared_ptr<Server>> nodes;
  for (Source& source : sources_) {
    ClientOptions options = options_;
    if (source.name) {
      // While a name cannot be resolved, its nodes stay as they were.
      if (auto found = AddressesOf(*source.name); !found.empty())
        source.addresses = std::move(found);
      if (options.tls && options.tls->server_name.empty())
        options.tls->server_name = source.name->host;
    }
    for (const std::string& address : source.addresses) {
      std::shared_ptr<Server> server = known_[address].lock();
      if (server == nullptr)
        known_[address] = server =
            Server::Create({address, source.bypasses_proxy}, options, credentials_);
      if (std::ranges::count(nodes, server) == 0) nodes.push_back(std::move(server));
    }
  }
  nodes_ = std::move(nodes);
  std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
  stale_at_ = Clock::now() + kNamesLast;
}

std::shared_ptr<Server> Fleet::home() {
  absl::ReleasableMutexLock lock(&mutex_);
  if (fixed_ || !home_->connection->lost) return home_;
  lock.Release();
  v1::SessionRequest call;
  call.mutable_get_status();
  const auto answers = AskAny(call, Effort::kQuick);
  absl::MutexLock again(&mutex_);
  if (answers.ok() && home_->connection->lost) home_ = answers->front().server;
  return home_;
}

std::shared_ptr<Server> Fleet::Prefer(const std::shared_ptr<Server>& server) {
  absl::MutexLock lock(&mutex_);
  for (const auto& own : nodes_) {
    if (own == server || own->connection->address() == server->connection->address()) return own;
  }
  return server;
}

std::vector<Answer> Fleet::AskOnce(const v1::SessionRequest& request, Effort effort) {
  std::vector<std::shared_ptr<Server>> servers = nodes();
  // Whoever is in a hurry does not wait to connect to a node that was lost, unless all were.
  const auto hopeless = [](const auto& server) {
    return !server->connection->Ready() && server->connection->lost;
  };
  if (effort == Effort::kQuick && CheckNotForked().ok()) {
    auto hopeful = servers;
    std::erase_if(hopeful, hopeless);
    if (!hopeful.empty()) servers = std::move(hopeful);
  }
  std::deque<Call> calls;
  for (const auto& server : servers) calls.emplace_back(server->connection, request, effort);
  std::vector<Answer> answers;
  answers.reserve(servers.size());
  for (size_t i = 0; i < servers.size(); ++i) answers.push_back({servers[i], calls[i].Take()});
  return answers;
}

std::vector<Answer> Fleet::AskAll(const v1::SessionRequest& request, Effort effort) {
  if (fixed_) return AskOnce(request, Effort::kFull);
  const Clock::time_point start = Clock::now();
  // If none is quick, all get their time.
  for (;; effort = Effort::kOnce) {
    std::vector<Answer> answers = AskOnce(request, effort);
    if (!std::ranges::all_of(answers, Unreached)) return answers;
    if (effort == Effort::kOnce && Clock::now() - start >= options_.retry_for) return answers;
    Answer& first = answers.front();
    if (const absl::Status paused = Waiter(*first.server->connection).Pause(); !paused.ok()) {
      return {{first.server, paused}};
    }
  }
}

absl::StatusOr<std::vector<Answer>> Fleet::AskAny(const v1::SessionRequest& request,
                                                  Effort effort) {
  std::vector<Answer> answers = AskAll(request, effort);
  absl::Status absent;
  for (const Answer& answer : answers) {
    const absl::Status& status = answer.reply.status();
    if (!status.ok() && !Unreached(answer) && !absl::IsNotFound(status)) return status;
    // What the others lack may be on the node that is lost.
    if (absent.ok() || Unreached(answer)) absent = status;
  }
  std::erase_if(answers, [](const Answer& answer) { return !answer.reply.ok(); });
  if (answers.empty()) return absent;
  return answers;
}

absl::StatusOr<std::vector<Answer>> Fleet::AskEach(const v1::SessionRequest& request) {
  std::vector<Answer> answers = AskAll(request);
  for (const Answer& answer : answers) WINNOW_RETURN_IF_ERROR(answer.reply.status());
  return answers;
}

std::vector<std::shared_ptr<Server>> Fleet::known() {
  absl::MutexLock lock(&mutex_);
  std::vector<std::shared_ptr<Server>> servers;
  for (const auto& [address, known] : known_) {
    if (std::shared_ptr<Server> server = known.lock()) servers.push_back(std::move(server));
  }
  return servers;
}

void Fleet::Close() {
  if (!CheckNotForked().ok()) return;
  {
    absl::MutexLock lock(&mutex_);
    closed_ = true;
  }
  for (const std::shared_ptr<Server>& server : known()) {
    server->front_end.ReleaseAll();
    server->leases.Stop();
  }
}

}  // namespace winnow::client
