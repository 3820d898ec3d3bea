// What a job will need, found by running its real model, layout, optimizer and step on a GPU that only counts.
#pragma once

#include <vector>

#include <quern/trainers/config/config.h>
#include <quern/trainers/plan/traffic.h>

namespace quern::trainers {

/// Of a stage's first rank. Memory is in bytes.
struct StagePlan {
  int64_t weights = 0;  ///< the masters, and the copies that stay between steps
  int64_t gradients = 0;
  int64_t optimizer = 0;
  int64_t peak = 0;
  Traffic traffic;  ///< in one step

  /// With gathered weights and every other passing buffer.
  int64_t activations() const { return peak - weights - gradients - optimizer; }
};

struct JobPlan {
  int64_t microbatches = 0;
  int64_t microbatch_size = 0;
  double bubble = 0;
  std::vector<StagePlan> stages;
};

/// The process cannot use a real GPU, before or after.
JobPlan plan_job(const Config& config, int world_size);

}  // namespace quern::trainers
