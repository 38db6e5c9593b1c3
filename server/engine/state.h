// What the engine holds. Only the scheduler's current leader may touch it, but for Renew(), the
// audits, the admission and the host memory.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cache/layer.h"
#include "server/device/backend.h"
#include "server/engine/attention/audits.h"
#include "server/engine/options.h"
#include "server/engine/sequences/layer_scales.h"
#include "server/engine/sequences/lineage.h"
#include "server/engine/tenants/handles.h"
#include "server/engine/tenants/host_memory.h"

namespace winnow {

// What the server keeps of a cache. Its pages belong to its sequences.
struct CacheState {
  std::string name;
  Layout layout;
  Memory& memory;  // Its tenant's.
  std::optional<Tensor> given_scales;
  Quota::Hold overhead;
  std::vector<LayerScales> scales;
  PagePool pool = layout.PoolIn(memory);
  int64_t sequences = 0;
};

// What the server keeps of a sequence: its layers' pages, and the serials of its writes.
struct SequenceState : Leased {
  // The latest change to a layer, which a retry may repeat and nothing older may follow.
  struct Change {
    uint64_t serial = 0;
    Range written;  // Empty for a truncation.
  };

  SequenceState(std::shared_ptr<CacheState> owner, Clock::time_point now);
  SequenceState(const SequenceState&) = delete;
  SequenceState& operator=(const SequenceState&) = delete;
  ~SequenceState() override { --cache->sequences; }

  // The host memory that a new one takes, without the tables and the lineage that a fork copies.
  static int64_t HostBytes(const Layout& layout);

  // Of its longest layer, and of its shortest.
  int length() const;
  int whole_length() const;
  int reserved() const { return reserved_pages.front().length; }
  // Sets pages aside for every layer to reach this length. False if not all of them fit.
  bool Reserve(int length);
  // Makes up for the reserved pages that a write has taken, once it has let go of the pages they
  // replaced.
  void Restock(int layer);
  // Sets aside what its reservation would lack after a truncation. False if that does not fit.
  bool PrepareCut(int length);
  void Cut(int length);

  const std::string id;  // For operators, who are not shown handles.
  Clock::time_point last_batch;
  std::shared_ptr<CacheState> cache;
  std::vector<Layer> layers;
  std::vector<ReservedPages> reserved_pages;
  std::vector<Change> changes;
  uint64_t serial = 0;  // The highest of any layer.
  uint64_t truncation_serial = 0;
  uint64_t version = 0;  // Counts its writes and truncations.
  bool read_only = false;
  Lineage lineage;

 private:
  bool FitReservation(int layer);
};

// What the host knows of a Stored. It never changes, so any thread may read it.
struct StoredInfo {
  virtual ~StoredInfo() = default;
  // What it takes beyond a few words.
  virtual int64_t host_bytes() const { return 0; }
};

// A tensor, a pattern or a matrix. Its pages are never written either: a change replaces them.
struct Stored : Leased {
  explicit Stored(int64_t& counter) : count(++counter) {}
  Stored(const Stored&) = delete;
  Stored& operator=(const Stored&) = delete;
  ~Stored() override { --count; }

  int64_t& count;
  std::shared_ptr<const StoredInfo> about;
  std::vector<Page> pages;
  int64_t version = 0;  // How often those two have been replaced.
};

struct FrontEndState;

// All that the callers with one name can see.
struct Tenant {
  absl::StatusOr<std::shared_ptr<CacheState>> FindCache(absl::string_view name) const;
  // Renews its lease. Null if there is none of that type.
  template <typename T>
  std::shared_ptr<T> Use(absl::string_view handle, Clock::time_point now) const {
    std::shared_ptr<T> object = handles.Find<T>(handle);
    if (object != nullptr) object->last_use = now;
    return object;
  }
  absl::StatusOr<std::shared_ptr<SequenceState>> UseSequence(absl::string_view handle,
                                                             Clock::time_point now) const;
  Usage usage() const;

  Identity identity;
  Memory memory;
  std::map<std::string, std::shared_ptr<CacheState>, std::less<>> caches;
  int64_t stored = 0;
  int64_t allocated_bytes = 0;
  Seconds compute{};  // A launch's time is shared equally among its jobs.
  ReadBytes sparse;
  // Each lasts as long as any of its pages do.
  std::map<std::string, std::weak_ptr<FrontEndState>, std::less<>> front_ends;
  HandleTable handles;
};

enum class Admission : uint8_t { kOpen, kDraining, kClosing };

struct State {
  State(EngineOptions engine_options, Backend& device, Address memory, Address host_pool = nullptr);

  // It is made on first use, and lasts as long as the state.
  Tenant& TenantOf(const Identity& identity);
  // As in Engine.
  std::vector<int> Renew(const Identity& caller, std::span<const absl::string_view> handles);
  // Of all tenants.
  Usage usage() const;
  bool draining() const { return admission != Admission::kOpen; }

  EngineOptions options;
  Backend& backend;
  const std::string boot = HandleTable::NewBoot();
  Arena arena;
  Arena host_arena;
  // Jobs see the state as const unless they change it, and taking some of this is no change.
  mutable HostMemory host_memory{options};
  absl::Mutex adding_tenant;  // Renew() holds it to find one.
  std::map<std::string, std::unique_ptr<Tenant>> tenants;
  std::atomic<Admission> admission = Admission::kOpen;
  Audits audits{options};
};

}  // namespace winnow
