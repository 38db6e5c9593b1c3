// What the engine holds. Only the scheduler's current leader may touch it, but for the audits.
#pragma once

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
  int64_t sequences = 0;
};

struct Sequence : Leased {
  // The latest change to a layer, which a retry may repeat and nothing older may follow.
  struct Change {
    uint64_t serial = 0;
    Range written;  // Empty for a truncation.
  };

  explicit Sequence(std::shared_ptr<Cache> owner)
      : cache(std::move(owner)), layers(cache->layout.layers), changes(layers.size()) {
    ++cache->sequences;
  }
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence() override { --cache->sequences; }

  std::shared_ptr<Cache> cache;
  std::vector<Layer> layers;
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

struct State {
  State(EngineOptions engine_options, Backend& device, Address memory,
        Address host_memory = nullptr)
      : options(std::move(engine_options)),
        backend(device),
        arena(std::span(memory, options.memory_bytes)),
        host_arena(std::span(host_memory, options.host_memory_bytes)) {}

  absl::StatusOr<std::shared_ptr<Cache>> FindCache(const std::string& name) const;
  // Renews its lease. Null if there is none of that type.
  template <typename T>
  std::shared_ptr<T> Use(const std::string& handle) const {
    std::shared_ptr<T> object = handles.Find<T>(handle);
    if (object != nullptr) object->last_use = options.now();
    return object;
  }
  absl::StatusOr<std::shared_ptr<Sequence>> UseSequence(const std::string& handle) const;
  Usage usage() const;

  EngineOptions options;
  Backend& backend;
  Arena arena;
  Arena host_arena;
  std::map<std::string, std::shared_ptr<Cache>> caches;
  int64_t stored = 0;
  HandleTable handles;
  Audits audits{options};
};

}  // namespace winnow
