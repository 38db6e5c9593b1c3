#include "server/engine/sequences/reads.h"

#include <algorithm>

#include "server/engine/requests/check.h"

namespace winnow {
namespace {

class LayerJob : public Job {
 public:
  LayerJob(absl::string_view handle, int64_t layer, RequestMemory& memory)
      : handle_(handle), layer_(layer), memory_(memory) {}

  bool lengthy() const final { return true; }
  absl::Status Start(State& state, Tenant& tenant, const Launch& /*launch*/) final {
    WINNOW_ASSIGN_OR_RETURN(sequence_, tenant.UseSequence(handle_, state.options.now()));
    WINNOW_RETURN_IF_ERROR(CheckRange("layer", layer_, 0, std::ssize(sequence_->layers) - 1));
    return Prepare(memory_);
  }

 protected:
  virtual absl::Status Prepare(RequestMemory& memory) = 0;

  const Geometry& geometry() const { return sequence_->cache->layout.geometry; }
  const PagePool& pool() const { return sequence_->cache->pool; }
  CacheState& cache() const { return *sequence_->cache; }
  Layer& layer() const { return sequence_->layers[layer_]; }
  LayerScales& scales() const { return cache().scales[layer_]; }

 private:
  absl::string_view handle_;
  int64_t layer_;
  RequestMemory& memory_;
  std::shared_ptr<SequenceState> sequence_;
};

class TokensJob final : public LayerJob {
 public:
  TokensJob(absl::string_view handle, int64_t layer, int64_t start, std::optional<int64_t> stop,
            KeysAndValues& result, RequestMemory& memory)
      : LayerJob(handle, layer, memory), start_(start), stop_(stop), result_(result) {}

  bool Stage(Launch& launch) override {
    const Geometry& g = geometry();
    const int64_t k_bytes = int64_t{g.kv_heads} * g.key_bytes();
    const int64_t v_bytes = int64_t{g.kv_heads} * g.separate_value_bytes();
    while (left_.size() > 0) {
      const int page = left_.begin / g.page_tokens;
      Range run = left_.within(page, g.page_tokens);
      run.end = std::min<int64_t>(run.end, run.begin + launch.output_room(k_bytes + v_bytes));
      if (run.size() == 0 || !launch.Join(pool(), 0) || !launch.Fits({})) return false;
      const auto output = [&](Tensor& tensor, int64_t bytes) {
        Address to = &Elements(tensor)[(run.begin - start_) * bytes];
        return Rows{launch.Output({to, run.size() * bytes}), bytes, bytes / g.kv_heads};
      };
      launch.reads.push_back({.page = layer().kv()[page].number(),
                              .positions = run,
                              .k = output(result_.k, k_bytes),
                              .v = g.value_in_key ? Rows{} : output(*result_.v, v_bytes)});
      left_.begin = run.end;
    }
    return true;
  }

 private:
  absl::Status Prepare(RequestMemory& memory) override {
    const Geometry& g = geometry();
    const int64_t stop = stop_.value_or(layer().length());
    WINNOW_RETURN_IF_ERROR(CheckRange("stop", stop, 0, layer().length()));
    WINNOW_RETURN_IF_ERROR(CheckRange("start", start_, 0, stop));
    if (start_ < layer().first_stored()) {
      return Unready("start is %d, and the window has freed the tokens before %d", start_,
                     layer().first_stored());
    }
    left_ = {static_cast<int>(start_), static_cast<int>(stop)};
    WINNOW_RETURN_IF_ERROR(
        Allocate(result_.k, "k", g.dtype, {left_.size(), g.kv_heads, g.head_dim}, memory));
    if (g.value_in_key) return absl::OkStatus();
    return Allocate(result_.v.emplace(), "v", g.dtype, {left_.size(), g.kv_heads, g.value_dim},
                    memory);
  }

  int64_t start_;
  std::optional<int64_t> stop_;
  KeysAndValues& result_;
  Range left_;
};

// Fetches the pages as they are, and then unpacks them.
class RepresentationsJob final : public LayerJob {
 public:
  RepresentationsJob(absl::string_view handle, int64_t layer, Representations& result,
                     RequestMemory& memory)
      : LayerJob(handle, layer, memory), result_(result) {}

  bool Stage(Launch& launch) override {
    if (!contents_.empty() && !StageSketching(launch)) return false;
    const int64_t page_bytes = geometry().representation_page_bytes();
    while (fetched_ < std::ssize(contents_)) {
      const auto [page, offset] = std::div(fetched_, page_bytes);
      const int64_t bytes = std::min(page_bytes - offset, 16 * launch.output_room(16));
      if (bytes == 0 || !launch.Join(pool(), 0) || !launch.Fits({})) return false;
      launch.copies.push_back(
          {layer().representations()[pages_.begin + static_cast<int>(page)].address() + offset,
           launch.Output({&contents_[fetched_], bytes}), bytes});
      fetched_ += bytes;
    }
    return true;
  }

  void Finish(State& /*state*/, Tenant& /*tenant*/, Seconds /*compute*/) override {
    const Geometry& g = geometry();
    PageArray fetched = pool().representations;
    fetched.base = contents_.data();
    fetched.page_stride = g.representation_page_bytes();
    for (int unit = units_.begin; unit < units_.end; ++unit) {
      for (int head = 0; head < g.kv_heads; ++head) {
        const std::byte* stored =
            fetched.at(unit / g.page_units() - pages_.begin, head, unit % g.page_units());
        g.sketched() ? UnpackSketch(stored, unit, head) : UnpackSummary(stored, unit, head);
      }
    }
  }

 private:
  // Returns whether the sketches were up to date. A launch would copy them before it made new ones.
  bool StageSketching(Launch& launch) {
    if (!launch.Join(pool(), 0) || !launch.Fits({.inputs = scales().input_bytes()})) return false;
    const int64_t entries = launch.entries();
    scales().StageForQuery(layer(), cache().layout, cache().memory, launch);
    scales_ = scales().values();
    if (launch.entries() > entries) fetched_ = 0;
    return launch.entries() == entries;
  }

  absl::Status Prepare(RequestMemory& memory) override {
    const Geometry& g = geometry();
    units_ = {layer().first_stored() / g.unit_tokens(), layer().length() / g.unit_tokens()};
    if (units_.size() > 0) pages_ = units_.pieces(g.page_units());
    result_.start = layer().first_stored();

    const Shape rows = {units_.size(), g.kv_heads, g.head_dim};
    const int64_t tokens = int64_t{units_.size()} * g.unit_tokens();
    if (g.representation == Representation::kMinMax) {
      WINNOW_RETURN_IF_ERROR(Allocate(result_.minima.emplace(), "minima", g.dtype, rows, memory));
      WINNOW_RETURN_IF_ERROR(Allocate(result_.maxima.emplace(), "maxima", g.dtype, rows, memory));
    } else {
      WINNOW_RETURN_IF_ERROR(Allocate(result_.means.emplace(), "means",
                                      g.sketched() ? DType::kFloat32 : g.dtype, rows, memory));
    }
    if (g.sketched()) {
      WINNOW_RETURN_IF_ERROR(Allocate(result_.signs.emplace(), "signs", DType::kUInt8,
                                      {tokens, g.kv_heads, g.head_dim / 8}, memory));
      WINNOW_RETURN_IF_ERROR(Allocate(result_.magnitudes.emplace(), "magnitudes", DType::kFloat32,
                                      {tokens, g.kv_heads}, memory));
    }
    const int64_t bytes = int64_t{pages_.size()} * g.representation_page_bytes();
    WINNOW_RETURN_IF_ERROR(memory.Add(bytes));
    contents_.resize(bytes);
    return absl::OkStatus();
  }

  void UnpackSummary(const std::byte* summary, int unit, int head) {
    const Geometry& g = geometry();
    const int64_t offset = (int64_t{unit - units_.begin} * g.kv_heads + head) * g.key_bytes();
    if (g.representation == Representation::kMean) {
      std::copy_n(summary, g.key_bytes(), &Elements(*result_.means)[offset]);
      return;
    }
    std::copy_n(summary, g.key_bytes(), &Elements(*result_.minima)[offset]);
    std::copy_n(summary + g.key_bytes(), g.key_bytes(), &Elements(*result_.maxima)[offset]);
  }

  void UnpackSketch(const std::byte* sketch, int unit, int head) {
    const Geometry& g = geometry();
    const SketchLayout layout = g.sketch();
    const int64_t index = unit - units_.begin;

    const auto* codes = reinterpret_cast<const int8_t*>(sketch + layout.mean_offset());
    const ChannelScales scales =
        ChannelScales{scales_.empty() ? nullptr : scales_.data()}.of(g, head);
    float* mean = &Elements<float>(*result_.means)[(index * g.kv_heads + head) * g.head_dim];
    for (int c = 0; c < g.head_dim; ++c) {
      mean[c] = layout.steps(sketch).mean * static_cast<float>(codes[c]) / scales[c];
    }
    for (int key = 0; key < kGroupTokens; ++key) {
      const int64_t row = (index * kGroupTokens + key) * g.kv_heads + head;
      Elements<float>(*result_.magnitudes)[row] = layout.magnitude(sketch, key);
      std::byte* signs = &Elements(*result_.signs)[row * g.head_dim / 8];
      for (int byte = 0; byte < g.head_dim / 8; ++byte) {
        signs[byte] = sketch[4 * layout.sign_index(key, byte / 4) + byte % 4];
      }
    }
  }

  Representations& result_;
  Range units_;
  Range pages_;
  std::vector<float> scales_;
  std::vector<std::byte> contents_;
  int64_t fetched_ = 0;
};

}  // namespace

std::unique_ptr<Job> ReadSequence(absl::string_view sequence, int64_t layer, int64_t start,
                                  std::optional<int64_t> stop, KeysAndValues& result,
                                  RequestMemory& memory) {
  return std::make_unique<TokensJob>(sequence, layer, start, stop, result, memory);
}

std::unique_ptr<Job> ReadRepresentations(absl::string_view sequence, int64_t layer,
                                         Representations& result, RequestMemory& memory) {
  return std::make_unique<RepresentationsJob>(sequence, layer, result, memory);
}

}  // namespace winnow
