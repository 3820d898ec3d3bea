#pragma once

#include <quern/dist/world.h>

namespace quern::dist {

/// See World::agree. While the ranks agree, only hashes travel.
bool agree_over(Channel& channel, const Statement& statement);

}  // namespace quern::dist
