// Winnow's C++ client.
//
// Every class here is a cheap reference: copies refer to the same thing, and any thread may use
// them. A call that the server refuses changes nothing; winnow/status.h tells which items were at
// fault. After DEADLINE_EXCEEDED, CANCELLED or UNAVAILABLE a write may or may not have landed:
// truncate to before it, and repeat it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "winnow/operators.h"
#include "winnow/status.h"
#include "winnow/types.h"

namespace winnow {

namespace v1 {
class Sequence;
}

namespace client {
class Flight;
class Tracked;
class Visit;

// A call, and the client whose connection it uses.
struct Sent {
  std::shared_ptr<Core> core;
  std::shared_ptr<Flight> flight;
};
}  // namespace client

class Client;

// The keys and values of one conversation, in every layer. Its lease is renewed in the background
// for as long as a copy of this exists; after that the server frees it when the lease ends.
class Sequence {
 public:
  // Whoever has this can adopt the sequence, with Cache::AdoptSequence. A move changes it.
  const std::string& handle() const;

  // These two ask the server, and so also catch up with writes that other processes have made.
  absl::StatusOr<SequenceInfo> Describe() const;
  absl::StatusOr<int64_t> Length(int64_t layer) const;

  // A copy of the first `length` tokens, or of all. It takes no memory until one side writes.
  absl::StatusOr<Sequence> Fork(std::optional<int64_t> length = {}) const;
  absl::Status Truncate(int64_t length) const;
  absl::Status Renew() const;
  absl::Status Release() const;

  absl::StatusOr<KeysAndValues> Read(int64_t layer, int64_t start = 0,
                                     std::optional<int64_t> stop = {}) const;
  absl::StatusOr<Representations> ReadRepresentations(int64_t layer) const;

  // Writes it as it is now, for Cache::LoadSequence. The file appears whole or not at all.
  absl::Status Save(const std::string& path) const;
  // Copies it to the cache of the same name at `target`, which is declared if need be, and then
  // releases the original. Calls on it wait meanwhile, and afterwards go there. After an error it
  // is where it was.
  absl::Status Move(const Client& target) const;

 private:
  friend class Cache;
  friend class Client;
  friend class client::Visit;
  Sequence(std::shared_ptr<client::Core> core, std::shared_ptr<client::Tracked> tracked)
      : core_(std::move(core)), tracked_(std::move(tracked)) {}

  std::shared_ptr<client::Core> core_;
  std::shared_ptr<client::Tracked> tracked_;
};

// One sequence's share of a batch, whose tensors hold the items' tokens one after another.
struct Item {
  Sequence sequence;
  int64_t layer = 0;
  int64_t tokens = 1;
  std::optional<Selection> selection;
  // Writes only: where the caller believes that they go. The default is where the last one ended.
  std::optional<int64_t> position;
};

// A sequence and a length to fork or truncate it at. A fork's default is all of it.
struct Cut {
  Sequence sequence;
  std::optional<int64_t> length;
};

// A call that is in flight. It lands whether or not anyone asks for its result.
template <typename Result>
class [[nodiscard]] Future {
 public:
  // Whether the server has answered.
  bool Ready() const;
  // Waits for the result, which can be taken once.
  Result Get() const;

 private:
  friend class Cache;
  explicit Future(client::Sent sent) : sent_(std::move(sent)) {}

  client::Sent sent_;
};

using AppendFuture = Future<absl::Status>;
using AttentionFuture = Future<absl::StatusOr<AttentionResult>>;

// q is [tokens, q_heads, head_dim], k [tokens, kv_heads, head_dim] and v [tokens, kv_heads,
// value_dim], all in the cache's dtype and of any size. With value_in_key there is no v.
class Cache {
 public:
  const std::string& name() const { return name_; }
  // With the defaults filled in.
  const CacheSpec& spec() const { return spec_; }
  absl::StatusOr<CacheInfo> Describe() const;

  absl::StatusOr<Sequence> CreateSequence(std::optional<double> lease_seconds = {}) const;
  absl::StatusOr<std::vector<Sequence>> CreateSequences(
      int64_t count, std::optional<double> lease_seconds = {}) const;
  absl::StatusOr<Sequence> AdoptSequence(const std::string& handle) const;
  // What Sequence::Save wrote, on any server. After an error, nothing of it is left.
  absl::StatusOr<Sequence> LoadSequence(const std::string& path,
                                        std::optional<double> lease_seconds = {}) const;

  absl::Status Append(std::span<const Item> items, const TensorView& k,
                      const std::optional<TensorView>& v) const;
  absl::StatusOr<AttentionResult> Attend(std::span<const Item> items, const TensorView& q,
                                         const AttentionOptions& options = {}) const;
  // Appends, then attends.
  absl::StatusOr<AttentionResult> Step(std::span<const Item> items, const TensorView& q,
                                       const TensorView& k, const std::optional<TensorView>& v,
                                       const AttentionOptions& options = {}) const;
  // The scores by which Attend would choose its blocks.
  absl::StatusOr<Scores> Score(std::span<const Item> items, const TensorView& q,
                               const AttentionOptions& options = {}) const;

  // These return once the tensors are sent, and keep no reference to them. Calls on the same layer
  // of a sequence run in order, each waiting for the one before, and all other calls on a sequence
  // wait for its layers. After a write has failed, its layer refuses calls until the error has been
  // reported, or the sequence truncated.
  AppendFuture AppendAsync(std::span<const Item> items, const TensorView& k,
                           const std::optional<TensorView>& v) const;
  AttentionFuture AttendAsync(std::span<const Item> items, const TensorView& q,
                              const AttentionOptions& options = {}) const;
  AttentionFuture StepAsync(std::span<const Item> items, const TensorView& q, const TensorView& k,
                            const std::optional<TensorView>& v,
                            const AttentionOptions& options = {}) const;

 private:
  friend class Client;
  friend class Sequence;
  // What a call on a batch may take.
  struct Arguments;
  class Importer;

  Cache(std::shared_ptr<client::Core> core, CacheInfo info)
      : core_(std::move(core)), name_(std::move(info.name)), spec_(info.spec) {}

  Sequence Track(const v1::Sequence& state) const;
  template <typename Request>
  client::Sent Send(const Arguments& arguments, bool async) const;
  template <typename Request>
  absl::Status Prepare(const Arguments& arguments, const client::Visit& visit, bool async,
                       client::Flight& flight) const;

  std::shared_ptr<client::Core> core_;
  std::string name_;
  CacheSpec spec_;
};

class Client {
 public:
  // `address` is HOST:PORT or unix:PATH. Fails if no server answers there.
  static absl::StatusOr<Client> Connect(const std::string& address, ClientOptions options = {});

  // Creates the cache, or opens it if it exists with the same spec.
  absl::StatusOr<Cache> DeclareCache(const std::string& name, const CacheSpec& spec) const;
  absl::StatusOr<Cache> OpenCache(const std::string& name) const;
  absl::StatusOr<std::vector<CacheInfo>> ListCaches() const;
  // With `force`, also if it holds sequences.
  absl::Status DeleteCache(const std::string& name, bool force = false) const;

  // Sequence's methods, for many at once.
  absl::StatusOr<std::vector<Sequence>> Fork(std::span<const Cut> cuts) const;
  absl::Status Truncate(std::span<const Cut> cuts) const;
  absl::Status Release(std::span<const Sequence> sequences) const;

  absl::StatusOr<ServerStatus> Status() const;
  Operators ops() const { return {core_, /*keep=*/false}; }

  // Ends all calls and stops renewing leases, as happens anyway once nothing refers to the client.
  void Close() const;

 private:
  friend class Sequence;
  explicit Client(std::shared_ptr<client::Core> core) : core_(std::move(core)) {}

  std::shared_ptr<client::Core> core_;
};

}  // namespace winnow
