#pragma once

#include <cstdint>
#include <vector>

#include <quern/dist/pipeline/schedule.h>

namespace quern::dist {

struct ChunkCost {
  double forward = 1;
  double backward = 2;
};

/// Transfers take no time, and a pair takes as long as its two tasks together.
struct Simulation {
  double duration = 0;
  double bubble = 0;  ///< The share of `duration` that a stage is idle, on average.
  /// For each stage, the most tasks whose forward has begun and whose backward has not ended. Each holds one chunk's
  /// activations. Without a backward, a task ends with its forward.
  std::vector<int64_t> peak_in_flight;
};

/// Runs one schedule for each stage without a model. A send completes only with its receive, a group only as a whole,
/// and messages from one stage to another match in order of issue. `costs` is empty or has an entry for each chunk.
/// Throws an Error that names the stages and tasks of a deadlock, a mismatched message, or a task that is early,
/// missing, repeated or out of microbatch order.
Simulation simulate(const ScheduleSpec& spec, const std::vector<RankSchedule>& schedules,
                    const std::vector<ChunkCost>& costs = {});

}  // namespace quern::dist
