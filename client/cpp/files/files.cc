#include "files/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "winnow/random.h"
#include "winnow/status_macros.h"
#include "winnow/unix_socket.h"

namespace winnow::client {
namespace {

namespace fs = std::filesystem;

// What the path names in the end, which need not exist yet.
fs::path FollowLinks(fs::path path) {
  constexpr int kMostLinks = 40;
  std::error_code ignored;
  for (int i = 0; i < kMostLinks && fs::is_symlink(path, ignored); ++i) {
    path = path.parent_path() / fs::read_symlink(path, ignored);
  }
  return fs::absolute(path, ignored);
}

}  // namespace

absl::Status WriteAtomically(const std::string& path,
                             absl::FunctionRef<absl::Status(std::FILE*)> write) {
  const auto check = [&](bool succeeded) {
    return succeeded ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write " + path);
  };
  const auto fill = [&](const File& file) {
    WINNOW_RETURN_IF_ERROR(check(file != nullptr));
    WINNOW_RETURN_IF_ERROR(write(file.get()));
    return check(std::fflush(file.get()) == 0 && std::ferror(file.get()) == 0);
  };
  struct stat old = {};
  const bool exists = stat(path.c_str(), &old) == 0;
  WINNOW_RETURN_IF_ERROR(check(exists || errno == ENOENT));
  if (exists && !S_ISREG(old.st_mode)) return fill({std::fopen(path.c_str(), "wbe"), std::fclose});

  // The draft has no name until it is whole, so a process that is killed leaves nothing. NFS has no
  // such files, so there it has its name from the start.
  const fs::path target = FollowLinks(path);
  const fs::path folder = target.parent_path();
  const fs::path draft = folder / (".winnow-" + RandomHex(16) + ".part");
  const absl::Cleanup tidy = [&] { unlink(draft.c_str()); };
  const mode_t mode = exists ? 0600 : 0666;
  int descriptor = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
  const bool named = descriptor < 0 && errno == EOPNOTSUPP;
  if (named) descriptor = open(draft.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
  const File file(descriptor < 0 ? nullptr : fdopen(descriptor, "wb"), std::fclose);
  WINNOW_RETURN_IF_ERROR(fill(file));
  if (exists) {
    // Only root may give a file away. Another group must not get the old one's rights.
    const bool same_group =
        fchown(descriptor, old.st_uid, old.st_gid) == 0 || fchown(descriptor, -1, old.st_gid) == 0;
    WINNOW_RETURN_IF_ERROR(
        check(fchmod(descriptor, old.st_mode & (same_group ? 0777 : 0707)) == 0));
  }
  const std::string unnamed = "/proc/self/fd/" + std::to_string(descriptor);
  WINNOW_RETURN_IF_ERROR(check(fsync(descriptor) == 0 &&
                               (named || linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, draft.c_str(),
                                                AT_SYMLINK_FOLLOW) == 0) &&
                               rename(draft.c_str(), target.c_str()) == 0));
  // The new name should survive a crash too. Not every folder can be opened or synced.
  fsync(wire::Descriptor(open(folder.c_str(), O_RDONLY | O_CLOEXEC)).get());
  return absl::OkStatus();
}

}  // namespace winnow::client
