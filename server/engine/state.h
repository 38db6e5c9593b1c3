// What the engine holds. Only the scheduler's current leader may touch it, but for the audits and
// the admission.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/cache/layer.h"
#include "server/engine/audits.h"
#include "server/engine/handles.h"
#include "server/engine/options.h"

namespace winnow {

struct Cache {
  std::string name;
  Layout layout;
  Memory& memory;  // Its tenant's.
  int64_t sequences = 0;
};

struct Sequence : Leased {
  // The latest change to a layer, which a retry may repeat and nothing older may follow.
  struct Change {
    uint64_t serial = 0;
    Range written;  // Empty for a truncation.
  };

  Sequence(std::shared_ptr<Cache> owner, Clock::time_point now);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence() override { --cache->sequences; }

  // Of its longest layer.
  int length() const;
  int reserved() const { return spares.front().length; }
  // Sets pages aside for every layer to reach this length. False if not all of them fit.
  bool Reserve(int length);
  // Makes up for the spares that a write has taken, once it has let go of the pages they replaced.
  void Restock(int layer);

  const std::string id;  // For operators, who are not shown handles.
  Clock::time_point last_batch;
  std::shared_ptr<Cache> cache;
  std::vector<Layer> layers;
  std::vector<Spares> spares;
  std::vector<Change> changes;
  uint64_t serial = 0;  // The highest of any layer.
  uint64_t truncation_serial = 0;
};

// What the host knows of a Stored. It never changes, so any thread may read it.
struct About {
  virtual ~About() = default;
};

// A tensor, a pattern or a matrix. Its pages are never written either: a change replaces them.
struct Stored : Leased {
  explicit Stored(int64_t& counter) : count(++counter) {}
  Stored(const Stored&) = delete;
  Stored& operator=(const Stored&) = delete;
  ~Stored() override { --count; }

  int64_t& count;
  std::shared_ptr<const About> about;
  std::vector<Page> pages;
};

// All that the callers with one name can see.
struct Tenant {
  Usage usage() const;

  Memory memory;
  std::map<std::string, std::shared_ptr<Cache>> caches;
  int64_t stored = 0;
  HandleTable handles;
};

enum class Admission : uint8_t { kOpen, kDraining, kClosing };

struct State {
  State(EngineOptions engine_options, Backend& device, Address memory,
        Address host_memory = nullptr);

  // Chooses the caller and the tenant, before a job starts or finishes.
  void ActFor(const Identity& identity);

  // These three look among the tenant's objects.
  absl::StatusOr<std::shared_ptr<Cache>> FindCache(const std::string& name) const;
  // Renews its lease. Null if there is none of that type.
  template <typename T>
  std::shared_ptr<T> Use(const std::string& handle) const {
    std::shared_ptr<T> object = tenant->handles.Find<T>(handle);
    if (object != nullptr) object->last_use = options.now();
    return object;
  }
  absl::StatusOr<std::shared_ptr<Sequence>> UseSequence(const std::string& handle) const;
  // Of all tenants.
  Usage usage() const;
  bool draining() const { return admission != Admission::kOpen; }

  EngineOptions options;
  Backend& backend;
  const std::string boot = HandleTable::NewBoot();
  Arena arena;
  Arena host_arena;
  std::map<std::string, std::unique_ptr<Tenant>> tenants;
  const Identity* caller = nullptr;
  Tenant* tenant = nullptr;
  std::atomic<Admission> admission = Admission::kOpen;
  Audits audits{options};
};

}  // namespace winnow
