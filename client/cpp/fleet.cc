#include "fleet.h"

#include <deque>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "winnow/resolve.h"
#include "winnow/status.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

constexpr std::chrono::seconds kNamesLast(2);

// NAME:PORT, as opposed to a number, localhost, or a target with a scheme.
bool IsName(const std::string& address) {
  const std::string host = HostOf(address);
  return host.size() < address.size() && !absl::StrContains(host, ':') &&
         std::ranges::all_of(address.substr(address.rfind(':') + 1), absl::ascii_isdigit) &&
         std::ranges::any_of(host, absl::ascii_isalpha) && host != "localhost" && host != "unix";
}

// A node may have an address of each family, so only one family counts.
std::vector<std::string> AddressesOf(const std::string& name) {
  const std::string port = name.substr(name.rfind(':'));
  std::vector<std::string> addresses;
  for (const std::string& host : Resolve(HostOf(name), AF_INET)) addresses.push_back(host + port);
  if (!addresses.empty()) return addresses;
  for (const std::string& host : Resolve(HostOf(name), AF_INET6)) {
    addresses.push_back(absl::StrCat("[", host, "]", port));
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
  WINNOW_ASSIGN_OR_RETURN(Credentials credentials, CredentialsFor(options));
  std::vector<Source> sources;
  sources.reserve(addresses.size());
  for (const std::string& address : addresses) sources.push_back({address, {address}});
  return std::shared_ptr<Fleet>(
      new Fleet(std::move(sources), std::move(options), std::move(credentials)));
}

Fleet::Fleet(std::vector<Source> sources, ClientOptions options, Credentials credentials)
    : fixed_(sources.size() == 1 && !IsName(sources[0].given)),
      options_(std::move(options)),
      credentials_(std::move(credentials)),
      sources_(std::move(sources)) {
  home_ = nodes().front();
}

std::vector<std::shared_ptr<Core>> Fleet::nodes() {
  absl::MutexLock lock(&mutex_);
  if (!sources_.empty() && !closed_ && Clock::now() >= stale_at_) Update();
  return nodes_;
}

void Fleet::Update() {
  std::vector<std::shared_ptr<Core>> nodes;
  for (Source& source : sources_) {
    ClientOptions options = options_;
    if (IsName(source.given)) {
      // While a name cannot be resolved, its nodes stay as they were.
      if (auto found = AddressesOf(source.given); !found.empty())
        source.addresses = std::move(found);
      if (options.tls && options.tls->server_name.empty())
        options.tls->server_name = HostOf(source.given);
    }
    for (const std::string& address : source.addresses) {
      std::shared_ptr<Core> core = known_[address].lock();
      if (core == nullptr)
        known_[address] = core = std::make_shared<Core>(address, options, credentials_);
      if (std::ranges::count(nodes, core) == 0) nodes.push_back(std::move(core));
    }
  }
  nodes_ = std::move(nodes);
  std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
  stale_at_ = Clock::now() + kNamesLast;
}

std::shared_ptr<Core> Fleet::home() {
  absl::ReleasableMutexLock lock(&mutex_);
  if (fixed_ || !home_->connection.lost) return home_;
  lock.Release();
  v1::SessionRequest call;
  call.mutable_get_status();
  const auto answers = AskAny(call, Effort::kQuick);
  absl::MutexLock again(&mutex_);
  if (answers.ok() && home_->connection.lost) home_ = answers->front().core;
  return home_;
}

std::shared_ptr<Core> Fleet::Prefer(const std::shared_ptr<Core>& core) {
  absl::MutexLock lock(&mutex_);
  for (const auto& own : nodes_) {
    if (own == core || own->connection.address() == core->connection.address()) return own;
  }
  return core;
}

std::vector<Answer> Fleet::AskOnce(const v1::SessionRequest& request, Effort effort) {
  std::vector<std::shared_ptr<Core>> cores = nodes();
  // Whoever is in a hurry does not wait to connect to a node that was lost, unless all were.
  const auto hopeless = [](const auto& core) {
    return !core->connection.Ready() && core->connection.lost;
  };
  if (effort == Effort::kQuick) {
    auto hopeful = cores;
    std::erase_if(hopeful, hopeless);
    if (!hopeful.empty()) cores = std::move(hopeful);
  }
  std::deque<Errand> errands;
  for (const auto& core : cores) errands.emplace_back(core->connection, request, effort);
  std::vector<Answer> answers;
  answers.reserve(cores.size());
  for (size_t i = 0; i < cores.size(); ++i) answers.push_back({cores[i], errands[i].call.Finish()});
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
    std::this_thread::sleep_for(kRetryPause);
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

void Fleet::Close() {
  absl::MutexLock lock(&mutex_);
  closed_ = true;
  for (const auto& [address, known] : known_) {
    if (const std::shared_ptr<Core> core = known.lock()) core->tracker.Stop();
  }
}

}  // namespace winnow::client
