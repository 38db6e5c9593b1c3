#include "server/engine/tenants/host_memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

namespace winnow {

int64_t DefaultOverheadBytes() {
  const int64_t page = sysconf(_SC_PAGESIZE);
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;

  int64_t memory = sysconf(_SC_PHYS_PAGES) * page;
  for (const char* file :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(file) >> limit) memory = std::min(memory, limit);
  }
  int64_t left = memory - resident_pages * page;
  if (rlimit limit; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    // Threads' stacks take addresses much faster than memory.
    left = std::min(left, (static_cast<int64_t>(limit.rlim_cur) - mapped_pages * page) / 2);
  }
  return left / 2;
}

}  // namespace winnow
