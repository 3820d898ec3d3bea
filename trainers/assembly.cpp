#include <algorithm>

#include <quern/core/portable.h>
#include <quern/nn/fp8.h>
#include <quern/nn/lora.h>
#include <quern/nn/models/decoder.h>
#include <quern/trainers/assembly.h>
#include <quern/trainers/blaming.h>

namespace quern::trainers {

DType precision_on(Device device, const Config& config) {
  if (config.training.precision == DType::e4m3) return DType::bf16;
  return config.training.precision.value_or(device == Device::cuda ? DType::bf16 : DType::f32);
}

std::unique_ptr<nn::Chain> build_model(const Config& config) {
  auto model =
      config.model.registered ? config.model.registered() : std::make_unique<nn::Decoder>(config.model.decoder);
  require(model != nullptr, "the registered model's `make` gave a null pointer");
  if (const auto& lora = config.model.lora) blaming(config.cite("model.lora"), [&] { nn::apply_lora(*model, *lora); });
  blaming(config.cite("model.freeze"), [&] {
    for (const std::string& glob : config.model.freeze) nn::freeze(*model, glob);
    if (std::ranges::none_of(model->parameters(), &nn::Parameter::trainable)) reject("it leaves nothing to train");
  });
  for (nn::ModuleBase* block : model->blocks()) block->set_recompute(config.training.recompute == Recompute::full);
  if (config.training.recompute == Recompute::selective) nn::recompute_selectively(*model);
  if (config.training.precision == DType::e4m3) {
    const auto& exclude = config.training.fp8_exclude;
    blaming(config.cite(exclude.empty() ? "training.precision" : "training.fp8_exclude"),
            [&] { nn::Fp8::apply(*model, exclude); });
  }
  return model;
}

dist::ShardOptions shard_options(const Config& config, Device device) {
  const ParallelismConfig& parallelism = config.parallelism;
  return {.strategy = parallelism.sharding,
          .dp_replicate = static_cast<int>(parallelism.dp_replicate),
          .pp = static_cast<int>(parallelism.pp),
          .virtual_stages = static_cast<int>(parallelism.virtual_stages),
          .ep = static_cast<int>(parallelism.ep),
          .dtype = precision_on(device, config),
          .seed = static_cast<uint64_t>(config.run.seed)};
}

std::unique_ptr<nn::Optimizer> make_optimizer(const Config& config, nn::Model& model, int64_t steps) {
  const OptimizerConfig& given = config.optimizer;
  const Schedule schedule = config.lr_scheduler.over(steps);
  const double clip = config.training.max_grad_norm;
  const nn::Parameters parameters = model.parameters();
  if (given.type == OptimizerType::sgd) {
    return std::make_unique<nn::Sgd>(parameters,
                                     nn::SgdOptions{given.lr, given.momentum, given.weight_decay, clip, schedule});
  }
  return std::make_unique<nn::AdamW>(parameters, nn::AdamWOptions{given.lr, given.betas[0], given.betas[1], given.eps,
                                                                  given.weight_decay, clip, schedule, given.compact});
}

int64_t count_microbatches(const Config& config, int64_t samples) {
  return ceil_div(samples, config.training.micro_batch_size.value_or(samples));
}

}  // namespace quern::trainers
