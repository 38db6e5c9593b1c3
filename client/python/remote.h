#pragma once

#include <memory>

#include "winnow/page_spec.h"

namespace winnow::python {

// Pages on a server, as they pass from the client's extension to the library's.
struct Remote {
  std::shared_ptr<paged::RemotePages> pages;
};

}  // namespace winnow::python
