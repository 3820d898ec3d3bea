#pragma once

#include <quern/dist/comm/channel.h>
#include <quern/dist/world.h>

namespace quern::dist {

/// See World::agree. While the ranks agree, only hashes travel. The channel's members are a run of the
/// world's ranks, in which this one is `rank`.
bool agree_over(Channel& channel, int rank, const Statement& statement);

}  // namespace quern::dist
