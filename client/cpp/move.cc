// Moving a sequence to another server. The original is released last, so one of them always has it.
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "exporter.h"
#include "importer.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

absl::Status AtSource(const absl::Status& status) {
  if (!absl::IsUnavailable(status)) return status;
  return WithSequenceLost(absl::NotFoundError(
      absl::StrCat("sequence lost: its server went away during the move: ", status.message())));
}

// Losing the copy is not losing the sequence.
absl::Status AtTarget(const absl::Status& status) {
  if (status.ok()) return status;
  return {
      IsSequenceLost(status) ? absl::StatusCode::kUnavailable : status.code(),
      absl::StrCat("the sequence stays where it was, since the target failed: ", status.message())};
}

}  // namespace

absl::Status Sequence::Move(const Client& target) const {
  client::Location source = {core_, tracked_};
  while (!source.tracked->BeginMove()) {
    if (client::Location next = source.tracked->AwaitMove(); next.tracked != nullptr) source = next;
  }
  client::Location destination;
  const absl::Cleanup reopen = [&] { source.tracked->EndMove(destination); };
  source.tracked->AwaitFlights();

  const absl::StatusOr<v1::Sequence> state = client::DescribeAt(source);
  WINNOW_RETURN_IF_ERROR(AtSource(state.status()));
  const absl::StatusOr<Cache> own = Client(source.core).OpenCache(state->cache());
  WINNOW_RETURN_IF_ERROR(AtSource(own.status()));
  absl::StatusOr<Cache> cache = target.DeclareCache(own->name(), own->spec());
  if (absl::IsAlreadyExists(cache.status())) cache = target.OpenCache(own->name());
  WINNOW_RETURN_IF_ERROR(AtTarget(cache.status()));

  Cache::Importer importer(
      *cache, {state->lease_seconds(), state->reserved(), source.core->connection.address()});
  absl::Status imported;
  const absl::Status exported = client::Export(
      source.core->connection, *state, own->spec(),
      [&](const v1::ExportRecord& record) { return imported = importer.Add(record); });
  WINNOW_RETURN_IF_ERROR(imported.ok() ? AtSource(exported) : AtTarget(imported));

  // Only this client's calls have waited. If the source has gone by now, the copy is all there is.
  const absl::StatusOr<v1::Sequence> after = client::DescribeAt(source);
  if (after.ok() && after->serial() != state->serial()) {
    return absl::FailedPreconditionError(
        "the sequence stays where it was, since another client wrote to it during the move");
  }
  const absl::StatusOr<Sequence> copy = importer.Finish();
  WINNOW_RETURN_IF_ERROR(AtTarget(copy.status()));

  destination = {copy->core_, copy->tracked_};
  source.core->tracker.Drop(state->handle());
  if (after.ok()) source.core->tracker.ReleaseDropped();
  return absl::OkStatus();
}

}  // namespace winnow
