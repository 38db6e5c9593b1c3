#include "server/engine/reads.h"

#include <algorithm>

#include "server/engine/check.h"

namespace winnow {
namespace {

template <typename Request, typename Response>
class LayerJob : public Job {
 public:
  LayerJob(const Request& request, Response& response) : request_(request), response_(response) {}

  bool lengthy() const final { return true; }
  absl::Status Start(State& state, const Launch& /*launch*/) final {
    WINNOW_ASSIGN_OR_RETURN(sequence_, state.UseSequence(request_.sequence()));
    WINNOW_RETURN_IF_ERROR(
        CheckRange("layer", request_.layer(), 0, std::ssize(sequence_->layers) - 1));
    return Prepare(state.options.max_request_bytes);
  }

 protected:
  virtual absl::Status Prepare(int64_t limit_bytes) = 0;

  const Geometry& geometry() const { return sequence_->cache->layout.geometry; }
  const Layer& layer() const { return sequence_->layers[request_.layer()]; }

  const Request& request_;
  Response& response_;

 private:
  std::shared_ptr<Sequence> sequence_;
};

class TokensJob final : public LayerJob<v1::ReadSequenceRequest, v1::ReadSequenceResponse> {
 public:
  using LayerJob::LayerJob;

  bool Stage(Launch& launch) override {
    const Geometry& g = geometry();
    const int64_t k_bytes = int64_t{g.kv_heads} * g.key_bytes();
    const int64_t v_bytes = int64_t{g.kv_heads} * g.separate_value_bytes();
    while (left_.size() > 0) {
      const Range run = g.FirstRun(left_, launch.output_room(k_bytes + v_bytes));
      if (run.size() == 0 || !launch.Join(g, 0) || !launch.Fits({})) return false;
      const auto output = [&](v1::Tensor& tensor, int64_t bytes) {
        return launch.Output(
            {&Elements(tensor)[(run.begin - request_.start()) * bytes], run.size() * bytes});
      };
      launch.reads.push_back(
          {.page = layer().kv()[run.begin / g.block_size],
           .k = output(*response_.mutable_k(), k_bytes),
           .v = g.value_in_key ? nullptr : output(*response_.mutable_v(), v_bytes),
           .tokens = run});
      left_.begin = run.end;
    }
    return true;
  }

 private:
  absl::Status Prepare(int64_t limit_bytes) override {
    const Geometry& g = geometry();
    const int64_t stop = request_.has_stop() ? request_.stop() : layer().length();
    WINNOW_RETURN_IF_ERROR(CheckRange("stop", stop, 0, layer().length()));
    WINNOW_RETURN_IF_ERROR(CheckRange("start", request_.start(), 0, stop));
    if (request_.start() < layer().first_stored()) {
      return Unready("start is %d, and the window has freed the tokens before %d", request_.start(),
                     layer().first_stored());
    }
    left_ = {static_cast<int>(request_.start()), static_cast<int>(stop)};
    WINNOW_RETURN_IF_ERROR(Allocate(*response_.mutable_k(), "k", g.dtype,
                                    {left_.size(), g.kv_heads, g.head_dim}, limit_bytes));
    if (g.value_in_key) return absl::OkStatus();
    return Allocate(*response_.mutable_v(), "v", g.dtype, {left_.size(), g.kv_heads, g.value_dim},
                    limit_bytes);
  }

  Range left_;
};

// Fetches the pages as they are, a head at a time, and then unpacks them.
class RepresentationsJob final
    : public LayerJob<v1::ReadRepresentationsRequest, v1::ReadRepresentationsResponse> {
 public:
  using LayerJob::LayerJob;

  bool Stage(Launch& launch) override {
    const Geometry& g = geometry();
    for (; fetched_ < std::ssize(pages_); fetched_ += g.span_bytes()) {
      if (launch.output_room(g.span_bytes()) == 0 || !launch.Join(g, 0) || !launch.Fits({})) {
        return false;
      }
      const auto [page, offset] = std::div(fetched_, int64_t{g.representation_page_bytes()});
      launch.copies.push_back(
          {layer().representations()[spans_.begin + static_cast<int>(page)] + offset,
           launch.Output({&pages_[fetched_], g.span_bytes()}), g.span_bytes()});
    }
    return true;
  }

  void Finish(State& /*state*/, Seconds /*compute*/) override {
    const Geometry& g = geometry();
    for (int unit = units_.begin; unit < units_.end; ++unit) {
      const std::byte* page =
          &pages_[int64_t{unit / g.span_units() - spans_.begin} * g.representation_page_bytes()];
      for (int head = 0; head < g.kv_heads; ++head) {
        g.sketched() ? UnpackSketch(page, unit, head) : UnpackSummary(page, unit, head);
      }
    }
  }

 private:
  absl::Status Prepare(int64_t limit_bytes) override {
    const Geometry& g = geometry();
    units_ = {layer().first_stored() / g.unit_tokens(), layer().length() / g.unit_tokens()};
    if (units_.size() > 0) spans_ = units_.pieces(g.span_units());
    response_.set_start(layer().first_stored());

    const Shape rows = {units_.size(), g.kv_heads, g.head_dim};
    const int64_t tokens = int64_t{units_.size()} * g.unit_tokens();
    if (g.representation == Representation::kMinMax) {
      WINNOW_RETURN_IF_ERROR(
          Allocate(*response_.mutable_minima(), "minima", g.dtype, rows, limit_bytes));
      WINNOW_RETURN_IF_ERROR(
          Allocate(*response_.mutable_maxima(), "maxima", g.dtype, rows, limit_bytes));
    } else {
      WINNOW_RETURN_IF_ERROR(Allocate(*response_.mutable_means(), "means",
                                      g.sketched() ? DType::kFloat32 : g.dtype, rows, limit_bytes));
    }
    if (g.sketched()) {
      WINNOW_RETURN_IF_ERROR(Allocate(*response_.mutable_signs(), "signs", DType::kUInt8,
                                      {tokens, g.kv_heads, g.head_dim / 8}, limit_bytes));
      WINNOW_RETURN_IF_ERROR(Allocate(*response_.mutable_magnitudes(), "magnitudes",
                                      DType::kFloat32, {tokens, g.kv_heads}, limit_bytes));
    }
    pages_.resize(int64_t{spans_.size()} * g.representation_page_bytes());
    return absl::OkStatus();
  }

  void UnpackSummary(const std::byte* page, int unit, int head) {
    const Geometry& g = geometry();
    const std::byte* summary = page + g.summary_offset(head, unit);
    const int64_t offset = (int64_t{unit - units_.begin} * g.kv_heads + head) * g.key_bytes();
    if (g.representation == Representation::kMean) {
      std::copy_n(summary, g.key_bytes(), &Elements(*response_.mutable_means())[offset]);
      return;
    }
    std::copy_n(summary, g.key_bytes(), &Elements(*response_.mutable_minima())[offset]);
    std::copy_n(summary + g.key_bytes(), g.key_bytes(),
                &Elements(*response_.mutable_maxima())[offset]);
  }

  void UnpackSketch(const std::byte* page, int unit, int head) {
    const Geometry& g = geometry();
    const SketchLayout layout = g.sketch();
    const std::byte* span = page + g.span_offset(head);
    const int group = unit % SketchLayout::kGroups;
    const auto steps =
        reinterpret_cast<const SketchLayout::Steps*>(span + layout.steps_offset())[group];
    const int64_t index = unit - units_.begin;

    const auto* codes = reinterpret_cast<const int8_t*>(span + layout.mean_offset(group));
    std::transform(
        codes, codes + g.head_dim,
        &Elements<float>(*response_.mutable_means())[(index * g.kv_heads + head) * g.head_dim],
        [&](float code) { return steps.mean * code; });
    for (int i = 0; i < kGroupTokens; ++i) {
      const int key = group * kGroupTokens + i;
      const int64_t row = (index * kGroupTokens + i) * g.kv_heads + head;
      Elements<float>(*response_.mutable_magnitudes())[row] =
          steps.magnitude * static_cast<float>(span[layout.magnitudes_offset() + key]);
      std::byte* signs = &Elements(*response_.mutable_signs())[row * g.head_dim / 8];
      for (int byte = 0; byte < g.head_dim / 8; ++byte) {
        signs[byte] = span[4 * layout.sign_index(key, byte / 4) + byte % 4];
      }
    }
  }

  Range units_;
  Range spans_;
  std::vector<std::byte> pages_;
  int64_t fetched_ = 0;
};

}  // namespace

std::unique_ptr<Job> ReadSequence(const v1::ReadSequenceRequest& request,
                                  v1::ReadSequenceResponse& response, const CallOptions& /*call*/) {
  return std::make_unique<TokensJob>(request, response);
}

std::unique_ptr<Job> ReadRepresentations(const v1::ReadRepresentationsRequest& request,
                                         v1::ReadRepresentationsResponse& response,
                                         const CallOptions& /*call*/) {
  return std::make_unique<RepresentationsJob>(request, response);
}

}  // namespace winnow
