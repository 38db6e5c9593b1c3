// Winnow's C++ client.
//
// Every class here is a cheap reference: copies refer to the same thing, and any thread may use
// them. A call that the server refuses changes nothing; winnow/status.h tells which items were at
// fault. After DEADLINE_EXCEEDED, CANCELLED or UNAVAILABLE a write may or may not have landed:
// truncate to before it, and repeat it. A batch that spans nodes is a call on each of them.
//
// Once a process has connected, a child that it forks gets FAILED_PRECONDITION from every call.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "winnow/operators.h"
#include "winnow/page_spec.h"
#include "winnow/status.h"
#include "winnow/types.h"

namespace winnow {

namespace v1 {
class Cache;
class CreateSequencesRequest;
}  // namespace v1

namespace client {
class AttentionCall;
class Batch;
class Fleet;
class RemoteSequence;
}  // namespace client

class Client;

// The keys and values of one conversation, in every layer. Its lease is renewed in the background
// for as long as a copy of this exists; after that the server frees it when the lease ends.
class Sequence {
 public:
  // Whoever has this can adopt the sequence, with Cache::AdoptSequence. A move changes it.
  const std::string& handle() const;
  // Its server's address, and whether that was draining when it last answered this client.
  const std::string& node() const;
  bool draining() const;

  // These two ask the server, and so also catch up with writes that other processes have made.
  absl::StatusOr<SequenceInfo> Describe() const;
  absl::StatusOr<int64_t> Length(int64_t layer) const;

  // A copy of the first `length` tokens, or of all. It shares their pages until one side writes.
  absl::StatusOr<Sequence> Fork(std::optional<int64_t> length = {}) const;
  absl::Status Truncate(int64_t length) const;
  // Sets pages aside, so that every layer can grow to `length` even in a full pool. This replaces
  // any earlier reservation.
  absl::Status Reserve(int64_t length) const;
  absl::Status Renew() const;
  absl::Status Release() const;

  absl::StatusOr<KeysAndValues> Read(int64_t layer, int64_t start = 0,
                                     std::optional<int64_t> stop = {}) const;
  absl::StatusOr<Representations> ReadRepresentations(int64_t layer) const;

  // Writes it as it is now, for Cache::LoadSequence. The file appears whole or not at all.
  absl::Status Save(const std::string& path) const;
  // Copies it to the cache of the same name at `target`, which is declared if need be, and then
  // releases the original. Calls on it wait meanwhile, and afterwards go there. After an error it
  // is where it was. Of a fleet, it goes to the other node with the most room.
  absl::Status Move(const Client& target) const;

 private:
  friend class Cache;
  friend class Client;
  friend class client::Batch;
  explicit Sequence(std::shared_ptr<client::RemoteSequence> remote) : remote_(std::move(remote)) {}

  std::shared_ptr<client::RemoteSequence> remote_;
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

// A sequence and a length to fork, truncate or reserve it at. A fork's default is all of it.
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
  // Waits for that, and leaves the result. An error is the wait's own, such as an interruption.
  absl::Status Wait() const;
  // Waits for the result, which can be taken once.
  Result Get() const;

 private:
  friend class Cache;
  explicit Future(std::shared_ptr<client::AttentionCall> call) : call_(std::move(call)) {}

  std::shared_ptr<client::AttentionCall> call_;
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

  // Each goes to the node with the most room, and is given Sequence::Reserve(reserve).
  absl::StatusOr<Sequence> CreateSequence(std::optional<double> lease_seconds = {},
                                          int64_t reserve = 0) const;
  absl::StatusOr<std::vector<Sequence>> CreateSequences(int64_t count,
                                                        std::optional<double> lease_seconds = {},
                                                        int64_t reserve = 0) const;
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
  // reported, or the sequence truncated. Until then the sequence is not forked, saved or moved.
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
  class Importer;

  Cache(std::shared_ptr<client::Fleet> fleet, const v1::Cache& declared);

  struct Placement {
    int64_t reserve = 0;
    std::string avoid;   // Among several nodes, not this one.
    int64_t length = 0;  // That a copy is going to have.
  };

  // All the sequences that `request` asks for, or none.
  absl::StatusOr<std::vector<Sequence>> Place(v1::CreateSequencesRequest request,
                                              const Placement& placement) const;
  absl::StatusOr<std::vector<Sequence>> CreateAt(const std::shared_ptr<client::Server>& server,
                                                 const v1::CreateSequencesRequest& request,
                                                 int64_t reserve) const;

  std::shared_ptr<client::Fleet> fleet_;
  std::string name_;
  std::string server_run_;  // In which it was declared or opened.
  CacheSpec spec_;
  int64_t token_bytes_;  // In the tier that holds its keys.
};

class Client {
 public:
  // `address` is HOST:PORT or unix:PATH. Each address of a DNS name is a node, and they may come
  // and go. Fails if no server answers.
  static absl::StatusOr<Client> Connect(const std::string& address, ClientOptions options = {});
  static absl::StatusOr<Client> ConnectAll(const std::vector<std::string>& addresses,
                                           ClientOptions options = {});

  // Creates the cache, or opens it if it exists with the same spec.
  absl::StatusOr<Cache> DeclareCache(const std::string& name, const CacheSpec& spec) const;
  absl::StatusOr<Cache> OpenCache(const std::string& name) const;
  absl::StatusOr<std::vector<CacheInfo>> ListCaches() const;
  // With `force`, also if it holds sequences.
  absl::Status DeleteCache(const std::string& name, bool force = false) const;

  // Sequence's methods, for many at once.
  absl::StatusOr<std::vector<Sequence>> Fork(std::span<const Cut> cuts) const;
  absl::Status Truncate(std::span<const Cut> cuts) const;
  absl::Status Reserve(std::span<const Cut> cuts) const;
  absl::Status Release(std::span<const Sequence> sequences) const;

  // One layer's pages, all zero, for the calls of winnow/paged.h. They are on the node that ops()
  // uses. `channel_scales` is float32 [kv_heads, head_dim], or none for all ones.
  absl::StatusOr<std::shared_ptr<paged::RemotePages>> AllocatePages(
      const paged::PageSpec& spec, int64_t count,
      const std::optional<TensorView>& channel_scales) const;
  // The first error in a call that a GPU has made on such pages, among those that have run. Until
  // it has been returned here, that GPU's later calls give NaN and write nothing.
  absl::Status Check() const;

  // The sum of the nodes that answer. It is draining if they all are.
  absl::StatusOr<ServerStatus> Status() const;
  absl::StatusOr<std::vector<Node>> Nodes() const;
  // On one node, which is always the same until it is lost.
  Operators ops() const;

  // For admins. The first gives the longest sequences first, and with a limit of 0 all of them. The
  // second returns how many it released. The third needs a client of one node.
  absl::StatusOr<std::vector<SequenceSummary>> ListSequences(const SequenceFilter& filter = {},
                                                             int64_t limit = 0) const;
  absl::StatusOr<int64_t> Evict(const SequenceFilter& filter) const;
  absl::Status Drain(bool undo = false) const;

  // Ends all calls, releases allocated pages and stops renewing leases, as happens anyway once
  // nothing refers to the client.
  void Close() const;

 private:
  friend class Sequence;
  friend class Cache;
  explicit Client(std::shared_ptr<client::Fleet> fleet) : fleet_(std::move(fleet)) {}
  // Of that node alone.
  explicit Client(std::shared_ptr<client::Server> server);

  std::shared_ptr<client::Fleet> fleet_;
};

}  // namespace winnow
