// Moving a sequence to another server. The original is released last, so one of them always has it.
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "files/exporter.h"
#include "files/importer.h"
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

// Only this client's calls have waited for the move. So the original goes only if it is as it was
// copied, and another client's write is either in the copy or refused. False if it has changed.
bool ReleaseIfUnchanged(const client::RemoteSequence& source, const v1::Sequence& copied) {
  v1::SessionRequest call;
  call.mutable_release_sequences()->add_sequences(copied.handle());
  call.mutable_release_sequences()->add_versions(copied.version());
  const auto reply = source.server()->connection->Call(call, client::Effort::kUninterrupted);
  // With no answer, the copy may be all there is.
  if (!ItemsAtFault(reply.status()).empty()) return false;
  source.server()->leases.Forget(copied.handle());
  return true;
}

}  // namespace

absl::Status Sequence::Move(const Client& target) const {
  WINNOW_ASSIGN_OR_RETURN(const auto source, client::RemoteSequence::BeginMove(remote_));
  client::RemoteSequence::Pointer destination;
  const absl::Cleanup reopen = [&] { source->EndMove(destination); };
  WINNOW_RETURN_IF_ERROR(source->AwaitSubmitted());
  WINNOW_RETURN_IF_ERROR(source->FindFailedWrite());

  const absl::StatusOr<v1::Sequence> state = client::DescribeForExport(*source);
  WINNOW_RETURN_IF_ERROR(AtSource(state.status()));
  const absl::StatusOr<Cache> own = Client(source->server()).OpenCache(state->cache());
  WINNOW_RETURN_IF_ERROR(AtSource(own.status()));
  absl::StatusOr<Cache> cache = target.DeclareCache(own->name(), own->spec());
  if (absl::IsAlreadyExists(cache.status())) cache = target.OpenCache(own->name());
  WINNOW_RETURN_IF_ERROR(AtTarget(cache.status()));

  const Cache::Placement placement = {state->reserved(), source->server()->connection->address(),
                                      std::ranges::max(state->lengths())};
  Cache::Importer importer(*cache, {state->lease_seconds(), placement,
                                    std::span(state->lineage().data(), state->lineage_size())});
  WINNOW_RETURN_IF_ERROR(AtTarget(importer.Add(client::ExportHeader(*state, own->spec()))));
  absl::Status imported;
  const absl::Status exported = client::ExportTokens(
      *source, *state, own->spec(), importer.shared_tokens(),
      [&](const v1::ExportRecord& record) { return imported = importer.Add(record); });
  WINNOW_RETURN_IF_ERROR(imported.ok() ? AtSource(exported) : AtTarget(imported));
  const absl::StatusOr<Sequence> copy = importer.Finish();
  WINNOW_RETURN_IF_ERROR(AtTarget(copy.status()));

  if (!ReleaseIfUnchanged(*source, *state)) {
    copy->remote_->Discard();
    return absl::FailedPreconditionError(
        "the sequence stays where it was, since another client wrote to it during the move");
  }
  destination = copy->remote_;
  return absl::OkStatus();
}

}  // namespace winnow
