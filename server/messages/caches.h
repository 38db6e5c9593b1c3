#pragma once

#include "server/messages/method.h"
#include "winnow/v1/cache.pb.h"

namespace winnow::messages {

absl::StatusOr<std::shared_ptr<CacheState>> DeclareCache(const Scope& scope,
                                                         const std::string& name,
                                                         const v1::CacheSpec& spec);

}  // namespace winnow::messages
