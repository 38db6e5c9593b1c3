#include "files.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <memory>

#include "winnow/random.h"

namespace winnow::client {

absl::Status WriteAtomically(const std::string& path,
                             absl::FunctionRef<absl::Status(std::FILE*)> write) {
  const auto failure = [&] { return absl::ErrnoToStatus(errno, "cannot write " + path); };
  const std::string draft = path + "." + RandomHex(8) + ".part";
  std::FILE* file = std::fopen(draft.c_str(), "wbxe");
  if (file == nullptr) return failure();
  absl::Status status = write(file);
  if (std::ferror(file) != 0 || std::fflush(file) != 0 || fsync(fileno(file)) != 0) {
    status.Update(failure());
  }
  if (std::fclose(file) != 0) status.Update(failure());
  if (status.ok() && std::rename(draft.c_str(), path.c_str()) != 0) status = failure();
  if (!status.ok()) std::remove(draft.c_str());
  return status;
}

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rbe"),
                                                             std::fclose);
  std::string contents;
  std::array<char, 1 << 16> buffer;
  while (file != nullptr && std::ferror(file.get()) == 0) {
    if (std::feof(file.get()) != 0) return contents;
    contents.append(buffer.data(), std::fread(buffer.data(), 1, buffer.size(), file.get()));
  }
  return absl::ErrnoToStatus(errno, "cannot read " + path);
}

}  // namespace winnow::client
