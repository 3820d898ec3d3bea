// Who holds each parameter, worked out from the module tree before any memory is taken.
#pragma once

#include <set>
#include <vector>

#include <quern/dist/fsdp.h>

namespace quern::dist {

struct ParameterPlan {
  nn::Parameter parameter;
  std::set<int> stages;  ///< that use it
  bool here = false;     ///< whether this rank holds a shard
  bool spread = false;   ///< it is an expert's, which only some ranks of a stage have
  size_t unit = 0;
};

struct Plan {
  std::vector<int64_t> chunk_bounds;
  std::vector<nn::ModuleBase*> units;  ///< on this stage, the root first
  std::vector<ParameterPlan> parameters;
  bool uneven_experts = false;  ///< some ranks may have frozen, or trainable, ones of a layer where others have none
};

Plan make_plan(nn::ModuleBase& model, const Mesh& mesh, const ShardOptions& options);

}  // namespace quern::dist
