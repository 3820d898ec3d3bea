#pragma once

#include <string>
#include <vector>

#include <quern/dist/fsdp.h>
#include <quern/nn/optimizer.h>

namespace quern::dist::checkpoint {

/// This process's elements of a parameter's master weights, or of one of its moments.
struct Holding {
  std::string name;  ///< the parameter's, or such as "lm_head.weight:exp_avg"
  nn::Parameter parameter;
  Tensor values;  ///< it may be empty
  bool is_moment = false;
};

inline constexpr char moment_separator = ':';

inline std::vector<Holding> holdings_of(nn::ModuleBase& model, const nn::Optimizer* optimizer, const World& world) {
  for (const nn::Parameter& parameter : model.parameters()) {
    const auto* sharded = dynamic_cast<const ShardedModel*>(&parameter.store());
    require(sharded == nullptr || sharded->is_whole() || &sharded->mesh().world().transport() == &world.transport(),
            "parameter {} is sharded over another World, all of whose ranks must save or load it", parameter.name());
  }
  std::vector<Holding> holdings;
  for (const nn::Parameter& parameter : model.parameters())
    holdings.push_back({parameter.name(), parameter, parameter.shard().master});
  for (size_t i = 0; optimizer != nullptr && i < optimizer->parameters().size(); ++i) {
    const nn::Parameter& parameter = optimizer->parameters()[i];
    for (size_t k = 0; const std::string& moment : optimizer->moment_names())
      holdings.push_back({parameter.name() + moment_separator + moment, parameter, optimizer->moments(i)[k++], true});
  }
  return holdings;
}

}  // namespace quern::dist::checkpoint
