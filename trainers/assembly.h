// What a config comes to, for a run and for its plan alike.
#pragma once

#include <memory>

#include <quern/dist/fsdp.h>
#include <quern/nn/model.h>
#include <quern/nn/optimizer.h>
#include <quern/trainers/config/config.h>

namespace quern::trainers {

/// The type of the maths.
DType precision_on(Device device, const Config& config);
/// It has no memory yet.
std::unique_ptr<nn::Chain> build_model(const Config& config);
dist::ShardOptions shard_options(const Config& config, Device device);
/// For a run of that many steps.
std::unique_ptr<nn::Optimizer> make_optimizer(const Config& config, nn::Model& model, int64_t steps);
/// How many microbatches a rank's `samples` are cut into.
int64_t count_microbatches(const Config& config, int64_t samples);

}  // namespace quern::trainers
