#include "server/engine/sequences.h"

#include <algorithm>

#include "server/engine/check.h"
#include "winnow/status.h"

namespace winnow {
namespace {

void Describe(const Sequence& sequence, v1::Sequence& out) {
  out.set_handle(sequence.handle);
  out.set_cache(sequence.cache->name);
  for (const Layer& layer : sequence.layers) {
    out.add_lengths(layer.length());
    if (sequence.cache->layout.window > 0) out.add_starts(layer.first_stored());
  }
  out.set_serial(sequence.serial);
  out.set_lease_seconds(sequence.lease.count());
  out.set_reserved(sequence.reserved());
}

void CreateOnce(State& state, const std::string& key, int index, v1::Sequence& out,
                absl::FunctionRef<std::shared_ptr<Sequence>()> make) {
  Describe(*state.tenant->handles.AddOnce<Sequence>(key, index, state.options.now(), make), out);
}

absl::Status CheckRoomFor(const State& state, int64_t count) {
  return CheckLimit("sequences", state.tenant->usage().sequences + count,
                    state.options.max_sequences, "max_sequences");
}

absl::Status CheckStarts(const v1::CreateSequencesRequest& request, const Layout& layout) {
  if (request.starts().empty()) return absl::OkStatus();
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the length of starts", request.starts_size(), layout.layers, layout.layers));
  const int most = layout.window > 0 ? Layer::kMaxTokens : 0;
  for (int i = 0; const int64_t start : request.starts()) {
    if (start < 0 || start > most || start % kMaxBlockSize != 0) {
      return Invalid("starts[%d] is %d, and must be a multiple of %d from 0 to %d", i, start,
                     kMaxBlockSize, most);
    }
    ++i;
  }
  return absl::OkStatus();
}

absl::Status CheckCut(const Sequence& sequence, int64_t length) {
  WINNOW_RETURN_IF_ERROR(CheckRange("length", length, 0, sequence.length()));
  for (const Layer& layer : sequence.layers) {
    const int shortest = layer.ShortestTruncation(sequence.cache->layout);
    if (length > 0 && length < std::min(shortest, layer.length())) {
      return Unready(
          "length is %d, and must be 0 or at least %d: the window has freed older tokens", length,
          shortest);
    }
  }
  return absl::OkStatus();
}

void Cut(Sequence& sequence, int64_t length) {
  for (Layer& layer : sequence.layers) {
    layer.Truncate(sequence.cache->layout, static_cast<int>(length));
  }
  // The pages that were just freed go to the reservation first.
  sequence.Reserve(sequence.reserved());
}

}  // namespace

absl::Status CheckBatch(const State& state, absl::string_view field, int64_t size) {
  if (size >= 0 && size <= state.options.max_batch) return absl::OkStatus();
  return Invalid("%s is %d, and must be from 0 to %d (--max_batch)", field, size,
                 state.options.max_batch);
}

absl::Status CheckDistinct(const Sequences& sequences) {
  absl::flat_hash_map<const Sequence*, int> items(sequences.size());
  return CheckItems(static_cast<int>(sequences.size()), [&](int i) {
    const auto [first, is_new] = items.emplace(sequences[i].get(), i);
    if (is_new) return absl::OkStatus();
    return Invalid("its sequence is item %d's too, and may appear only once", first->second);
  });
}

absl::Status PoolIsFull(const Cache& cache, int item, absl::string_view what) {
  return WithItemsAtFault(
      absl::ResourceExhaustedError(absl::StrFormat(
          "item %d: the pool is full: the pages for %s do not fit in %s%s", item, what,
          cache.memory.device.DescribeRoom(),
          cache.layout.hot_blocks == 0 ? "" : " and " + cache.memory.host.DescribeRoom())),
      {item});
}

absl::Status CreateSequences(State& state, const v1::CreateSequencesRequest& request,
                             v1::CreateSequencesResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const auto cache, state.FindCache(request.cache()));
  WINNOW_RETURN_IF_ERROR(CheckBatch(state, "count", request.count()));
  WINNOW_RETURN_IF_ERROR(CheckKey(request.idempotency_key()));
  WINNOW_RETURN_IF_ERROR(CheckStarts(request, cache->layout));
  WINNOW_ASSIGN_OR_RETURN(const Seconds lease, ChooseLease(request.has_lease_seconds(),
                                                           request.lease_seconds(), state.options));
  if (!state.tenant->handles.IsRetry(request.idempotency_key())) {
    if (state.draining()) {
      return absl::UnavailableError("the server is draining, and takes no new sequences");
    }
    WINNOW_RETURN_IF_ERROR(CheckRoomFor(state, request.count()));
  }
  for (int i = 0; i < request.count(); ++i) {
    CreateOnce(state, request.idempotency_key(), i, *response.add_sequences(), [&] {
      auto sequence = std::make_shared<Sequence>(cache, state.options.now());
      sequence->lease = lease;
      std::ranges::transform(request.starts(), sequence->layers.begin(), [&](int64_t start) {
        return Layer(cache->layout, static_cast<int>(start));
      });
      return sequence;
    });
  }
  return absl::OkStatus();
}

absl::Status ForkSequences(State& state, const v1::ForkSequencesRequest& request,
                           v1::ForkSequencesResponse& response) {
  const auto& items = request.items();
  WINNOW_RETURN_IF_ERROR(CheckKey(request.idempotency_key()));
  WINNOW_ASSIGN_OR_RETURN(const Sequences parents, UseSequences(state, items));
  WINNOW_RETURN_IF_ERROR(CheckItems(items.size(), [&](int i) {
    return items[i].has_length() ? CheckCut(*parents[i], items[i].length()) : absl::OkStatus();
  }));
  if (!state.tenant->handles.IsRetry(request.idempotency_key())) {
    WINNOW_RETURN_IF_ERROR(CheckRoomFor(state, items.size()));
  }
  for (int i = 0; i < items.size(); ++i) {
    CreateOnce(state, request.idempotency_key(), i, *response.add_sequences(), [&] {
      auto fork = std::make_shared<Sequence>(parents[i]->cache, state.options.now());
      fork->lease = parents[i]->lease;
      fork->layers = parents[i]->layers;
      if (items[i].has_length()) Cut(*fork, items[i].length());
      return fork;
    });
  }
  return absl::OkStatus();
}

absl::Status TruncateSequences(State& state, const v1::TruncateSequencesRequest& request,
                               v1::TruncateSequencesResponse& response) {
  const auto& items = request.items();
  WINNOW_ASSIGN_OR_RETURN(const Sequences sequences, UseSequences(state, items));
  WINNOW_RETURN_IF_ERROR(CheckDistinct(sequences));
  const auto is_repeat = [&](int i) {
    return items[i].serial() == sequences[i]->truncation_serial;
  };
  WINNOW_RETURN_IF_ERROR(CheckItems(items.size(), [&](int i) {
    if (items[i].serial() == 0) return Invalid("serial is 0, and must be above 0");
    if (is_repeat(i)) return absl::OkStatus();
    if (items[i].serial() <= sequences[i]->serial) {
      return Unready("serial is %d, and must be above the sequence's latest, %d", items[i].serial(),
                     sequences[i]->serial);
    }
    return CheckCut(*sequences[i], items[i].length());
  }));
  for (int i = 0; i < items.size(); ++i) {
    Sequence& sequence = *sequences[i];
    if (!is_repeat(i)) {
      Cut(sequence, items[i].length());
      sequence.serial = sequence.truncation_serial = items[i].serial();
      std::ranges::fill(sequence.changes, Sequence::Change{.serial = sequence.serial});
    }
    Describe(sequence, *response.add_sequences());
  }
  return absl::OkStatus();
}

absl::Status ReserveSequences(State& state, const v1::ReserveSequencesRequest& request,
                              v1::ReserveSequencesResponse& /*response*/) {
  const auto& items = request.items();
  WINNOW_ASSIGN_OR_RETURN(const Sequences sequences, UseSequences(state, items));
  WINNOW_RETURN_IF_ERROR(CheckDistinct(sequences));
  WINNOW_RETURN_IF_ERROR(CheckItems(items.size(), [&](int i) {
    return CheckRange("length", items[i].length(), 0, Layer::kMaxTokens);
  }));
  // Nothing shrinks until all have grown, so that a refusal can be undone.
  std::vector<int> before;
  for (int i = 0; i < items.size(); ++i) {
    before.push_back(sequences[i]->reserved());
    const auto length = static_cast<int>(items[i].length());
    if (length < before[i] || sequences[i]->Reserve(length)) continue;
    for (int j = i; j >= 0; --j) sequences[j]->Reserve(before[j]);
    return PoolIsFull(*sequences[i]->cache, i, absl::StrCat("a length of ", length));
  }
  for (int i = 0; i < items.size(); ++i) sequences[i]->Reserve(static_cast<int>(items[i].length()));
  return absl::OkStatus();
}

absl::Status RenewSequences(State& state, const v1::RenewSequencesRequest& request,
                            v1::RenewSequencesResponse& response) {
  for (int i = 0; i < request.sequences_size(); ++i) {
    if (state.Use<Leased>(request.sequences(i)) == nullptr) response.add_lost(i);
  }
  return absl::OkStatus();
}

absl::Status ReleaseSequences(State& state, const v1::ReleaseSequencesRequest& request,
                              v1::ReleaseSequencesResponse& /*response*/) {
  for (const std::string& handle : request.sequences()) state.tenant->handles.Remove(handle);
  return absl::OkStatus();
}

absl::Status DescribeSequences(State& state, const v1::DescribeSequencesRequest& request,
                               v1::DescribeSequencesResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const Sequences sequences, UseSequences(state, request.sequences()));
  for (const auto& sequence : sequences) Describe(*sequence, *response.add_sequences());
  return absl::OkStatus();
}

}  // namespace winnow
