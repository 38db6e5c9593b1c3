#include "kernels/settings.h"

#include <bit>
#include <cmath>

#include "winnow/invalid.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

constexpr int kMaxKvHeads = 256;
constexpr int kMaxPageTokens = 1 << 16;
constexpr int kDefaultBlockSize = 16;
constexpr int kDefaultBudget = 2048;
constexpr int kDefaultSinks = 16;
constexpr int kDefaultRecent = 64;

// Stored rows are whole 16-byte chunks.
absl::Status CheckChannels(absl::string_view field, int64_t channels, int64_t most, bool fp8) {
  return CheckMultiple(field, channels, fp8 ? 16 : 8, most, fp8 ? " with fp8" : "");
}

// Why this selection cannot be sampled, or null.
const char* NeedsBlocks(const Selection& selection, const Geometry& geometry) {
  if (!geometry.sketched()) return "a representation other than sketch";
  if (selection.shared) return "selection.shared";
  return selection.mass ? "selection.mass" : nullptr;
}

absl::StatusOr<bool> Samples(const Selection& selection, const Geometry& geometry, Report report) {
  const char* obstacle = NeedsBlocks(selection, geometry);
  const bool asked = selection.method == Selection::Method::kSample;
  if (!selection.method && !obstacle)
    return report == Report::kNothing || report == Report::kTokens;
  if (asked && obstacle)
    return Invalid("selection.method is sample, and %s needs blocks", obstacle);
  if (asked || !selection.method || selection.method == Selection::Method::kBlocks) return asked;
  return Invalid("selection.method is %d, and must be sample or blocks",
                 static_cast<int>(*selection.method));
}

absl::StatusOr<Selector> PrefillSelector(const Selection& s, double mass, Report report) {
  if (s.budget || s.ratio || s.sinks || s.recent || s.shared || s.dense || s.mass || s.method) {
    return Invalid("a selection with prefill_mass takes no other field");
  }
  if (report != Report::kNothing) {
    return Invalid("a Prefill goes with none of score, return_blocks and return_tokens");
  }
  const Selector selector = {.prefill_mass = static_cast<float>(mass)};
  if (selector.prefill_mass > 0 && mass < 1) return selector;
  return Invalid("the Prefill's mass is %g, and must be above 0 and below 1", mass);
}

}  // namespace

absl::StatusOr<Geometry> MakeGeometry(const paged::PageSpec& spec) {
  const int64_t value_dim = spec.value_dim.value_or(spec.head_dim);
  const int64_t block_size = spec.block_size.value_or(kDefaultBlockSize);
  WINNOW_RETURN_IF_ERROR(CheckRange("kv_heads", spec.kv_heads, 1, kMaxKvHeads));
  WINNOW_RETURN_IF_ERROR(CheckChannels("head_dim", spec.head_dim, kMaxHeadDim, spec.fp8));
  WINNOW_RETURN_IF_ERROR(CheckChannels(
      "value_dim", value_dim,
      std::min<int64_t>(kMaxValueDim, spec.value_in_key ? spec.head_dim : kMaxValueDim), spec.fp8));
  if (block_size < 16 || block_size > kMaxBlockSize ||
      !std::has_single_bit(static_cast<uint64_t>(block_size))) {
    return Invalid("block_size is %d, and must be 16, 32, 64 or 128", block_size);
  }
  const int least_page = std::max(kGroupTokens, static_cast<int>(block_size));
  const int64_t page_tokens = spec.page_tokens.value_or(least_page);
  WINNOW_RETURN_IF_ERROR(CheckMultiple("page_tokens", page_tokens, least_page, kMaxPageTokens));
  if (spec.dtype < DType::kFloat16 || spec.dtype > DType::kFloat32) {
    const bool known = spec.dtype > DType::kFloat32 && spec.dtype <= DType::kUInt8;
    return Invalid("dtype is %s, and must be float16, bfloat16 or float32",
                   known ? NameOf(spec.dtype) : "not set");
  }
  return Geometry{.dtype = spec.dtype,
                  .representation = spec.representation,
                  .value_in_key = spec.value_in_key,
                  .fp8 = spec.fp8,
                  .kv_heads = static_cast<int>(spec.kv_heads),
                  .head_dim = static_cast<int>(spec.head_dim),
                  .value_dim = static_cast<int>(value_dim),
                  .block_size = static_cast<int>(block_size),
                  .page_tokens = static_cast<int>(page_tokens)};
}

absl::StatusOr<Selector> MakeSelector(const Selection& selection, const Geometry& geometry,
                                      Report report) {
  if (selection.prefill_mass) return PrefillSelector(selection, *selection.prefill_mass, report);
  if (selection.budget.has_value() + selection.ratio.has_value() + selection.dense > 1) {
    return Invalid("a selection may have only one of budget, ratio and dense");
  }
  if (selection.dense) {
    if (selection.sinks || selection.recent || selection.shared || selection.mass ||
        selection.method) {
      return Invalid("a dense selection takes no sinks, recent, shared, mass or method");
    }
    return Selector{.samples = report == Report::kTokens};
  }

  const int64_t sinks = selection.sinks.value_or(kDefaultSinks);
  const int64_t recent = selection.recent.value_or(kDefaultRecent);
  WINNOW_RETURN_IF_ERROR(CheckRange("selection.sinks", sinks, 0, kMaxTokens));
  // The keys of an incomplete unit have no representation, so they must always be read.
  WINNOW_RETURN_IF_ERROR(
      CheckRange("selection.recent", recent, geometry.sketched() ? kGroupTokens : 0, kMaxTokens));
  Selector selector = {.sinks = static_cast<int>(sinks),
                       .recent = std::max(1, static_cast<int>(recent)),
                       .mass = static_cast<float>(selection.mass.value_or(0)),
                       .shared = selection.shared};
  WINNOW_ASSIGN_OR_RETURN(selector.samples, Samples(selection, geometry, report));
  WINNOW_RETURN_IF_ERROR(CheckReport(selector, report));
  if (selection.mass) {
    if (!(selector.mass > 0 && selector.mass < 1)) {
      return Invalid("selection.mass is %g, and must be above 0 and below 1", *selection.mass);
    }
    if (!geometry.sketched()) return Invalid("selection.mass needs the sketch representation");
  }

  // Enough wherever the blocks' edges fall, so that a budget that works now works at every length.
  const int block = geometry.block_size;
  const int least = RoundUp(selector.sinks, block) + (selector.recent + block - 1) + block;
  const int64_t budget = selection.ratio ? least : selection.budget.value_or(kDefaultBudget);
  if (budget < least) {
    return Invalid(
        "selection.budget is %d, and the minimum is %d: the blocks of %d sinks and %d recent "
        "tokens, and one more block of %d",
        budget, least, sinks, recent, block);
  }
  if (selection.ratio && !(*selection.ratio > 0 && *selection.ratio <= 1)) {
    return Invalid("selection.ratio is %g, and must be above 0 and at most 1", *selection.ratio);
  }
  selector.budget = static_cast<int>(std::min<int64_t>(budget, kMaxTokens));
  selector.ratio = selection.ratio.value_or(0);
  return selector;
}

absl::Status CheckReport(const Selector& selector, Report report) {
  if (report == Report::kBlocks && selector.samples) {
    return Invalid("the selection's method is sample, and return_blocks needs blocks");
  }
  if (report == Report::kTokens && !selector.samples) {
    return Invalid("the selection's method is blocks, and return_tokens needs sample");
  }
  return absl::OkStatus();
}

absl::Status CheckTakesChannelScales(const Geometry& geometry) {
  return geometry.sketched() ? absl::OkStatus()
                             : Invalid("channel_scales needs the sketch representation");
}

absl::Status SetLogits(std::optional<double> scale, std::optional<double> soft_cap,
                       const Geometry& geometry, Operands& operands) {
  if (scale) {
    WINNOW_RETURN_IF_ERROR(CheckPositive("scale", *scale));
  } else if (geometry.value_in_key) {
    return Invalid("scale is missing, and is required with value_in_key");
  }
  if (soft_cap) WINNOW_RETURN_IF_ERROR(CheckPositive("soft_cap", *soft_cap));
  operands.scale = static_cast<float>(scale.value_or(1 / std::sqrt(geometry.head_dim)));
  operands.soft_cap = static_cast<float>(soft_cap.value_or(0));
  return absl::OkStatus();
}

}  // namespace winnow
