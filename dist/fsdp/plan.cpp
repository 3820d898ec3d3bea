#include <algorithm>
#include <map>
#include <ranges>

#include <quern/dist/expert_parallel.h>
#include <quern/dist/fsdp/plan.h>
#include <quern/dist/pipeline/partition.h>
#include <quern/nn/model.h>
#include <quern/nn/moe/experts.h>

namespace quern::dist {
namespace {

using nn::ModuleBase;
using Stages = std::set<int>;

std::vector<int64_t> cut_into_chunks(ModuleBase& model, const ShardOptions& options) {
  const auto* chain = dynamic_cast<const nn::Chain*>(&model);
  if (chain == nullptr) reject("pp is {}, but only an nn::Chain can be cut into stages", options.pp);
  const auto costs = chain->links() | std::views::transform(&nn::Chain::Link::cost) | std::ranges::to<std::vector>();
  const int64_t chunks = int64_t{options.pp} * options.virtual_stages;
  if (options.virtual_stages < 1 || chunks > std::ssize(costs)) {
    reject("pp {} times virtual_stages {} cannot be made of the model's {} links", options.pp, options.virtual_stages,
           costs.size());
  }
  return partition(costs, chunks);
}

/// By path, for the modules that a link names and those inside them.
std::map<std::string, Stages> stages_of_modules(ModuleBase& model, const std::vector<int64_t>& bounds, int pp) {
  std::map<std::string, Stages> stages;
  for (size_t chunk = 0; chunk + 1 < bounds.size(); ++chunk) {
    for (int64_t link = bounds[chunk]; link < bounds[chunk + 1]; ++link) {
      for (ModuleBase* named : dynamic_cast<nn::Chain&>(model).links()[link].modules) {
        for (const ModuleBase* module : named->modules()) stages[module->path()].insert(static_cast<int>(chunk % pp));
      }
    }
  }
  return stages;
}

bool is_inside(const ModuleBase* module, const ModuleBase* outer) {
  while (module != nullptr && module != outer) module = module->parent();
  return module != nullptr;
}

/// Parents come before their children.
std::vector<ModuleBase*> choose_units(ModuleBase& model, const ShardOptions& options) {
  std::vector<ModuleBase*> chosen = options.units.empty() ? model.blocks() : model.find(options.units);
  if (options.pp > 1 && options.virtual_stages > 1) {
    // The root is called once for each chunk, and would reduce the embedding or the head every time.
    for (const auto& link : dynamic_cast<nn::Chain&>(model).links()) chosen.append_range(link.modules);
  }
  std::vector<ModuleBase*> units = model.modules();
  std::erase_if(units, [&](ModuleBase* module) { return module != &model && !std::ranges::contains(chosen, module); });
  return units;
}

/// By name: whether this rank has the expert that a parameter belongs to.
std::map<std::string, bool> expert_ownership(ModuleBase& model, const Mesh& mesh) {
  std::map<std::string, bool> owned;
  const int ep = mesh.size({Axis::expert});
  if (ep == 1) return owned;
  for (const ModuleBase* module : model.modules()) {
    const auto* experts = dynamic_cast<const nn::Experts*>(module);
    if (experts == nullptr) continue;
    const auto [first, count] = own_share(*experts, mesh);
    for (int64_t expert = 0; expert < experts->count(); ++expert) {
      for (const auto& parameter : experts->parameters_of(expert))
        owned[parameter.name()] = first <= expert && expert < first + count;
    }
  }
  if (owned.empty()) reject("ep is {}, but the model has no nn::Experts", ep);
  return owned;
}

bool is_partly_frozen(const ModuleBase* module) {
  const auto* experts = dynamic_cast<const nn::Experts*>(module);
  if (experts == nullptr) return false;
  const auto differs_from_first = [&](int64_t expert) {
    return !std::ranges::equal(experts->parameters_of(expert), experts->parameters_of(0), {}, &nn::Parameter::trainable,
                               &nn::Parameter::trainable);
  };
  return std::ranges::any_of(std::views::iota(int64_t{0}, experts->count()), differs_from_first);
}

}  // namespace

Plan make_plan(ModuleBase& model, const Mesh& mesh, const ShardOptions& options) {
  Plan plan;
  if (options.pp > 1) plan.chunk_bounds = cut_into_chunks(model, options);
  auto stages = stages_of_modules(model, plan.chunk_bounds, options.pp);
  std::vector<ModuleBase*> units = choose_units(model, options);
  // A module that no link names may be called on any stage, or on none. So it is left to the root, which all call.
  if (options.pp > 1)
    std::erase_if(units, [&](const ModuleBase* unit) { return unit != &model && !stages.contains(unit->path()); });
  Stages all;
  for (int stage = 0; stage < options.pp; ++stage) all.insert(stage);
  for (const ModuleBase* module : model.modules()) stages.try_emplace(module->path(), all);
  const int own_stage = mesh.index({Axis::stage});
  const auto is_here = [&](const ModuleBase* module) { return stages.at(module->path()).contains(own_stage); };
  std::ranges::copy_if(units, std::back_inserter(plan.units), is_here);

  std::map<std::string, std::vector<const ModuleBase*>> users;
  for (const ModuleBase* module : model.modules()) {
    for (const auto& [alias, parameter] : module->own_parameters()) users[parameter.name()].push_back(module);
  }
  const auto experts = expert_ownership(model, mesh);
  plan.uneven_experts = std::ranges::any_of(model.modules(), is_partly_frozen);
  for (const nn::Parameter& parameter : model.parameters()) {
    ParameterPlan& entry = plan.parameters.emplace_back(ParameterPlan{parameter});
    auto& modules = users.at(parameter.name());
    for (const ModuleBase* module : modules) entry.stages.merge(Stages(stages.at(module->path())));
    entry.spread = experts.contains(parameter.name());
    entry.here = entry.stages.contains(own_stage) && (!entry.spread || experts.at(parameter.name()));
    if (!entry.here) continue;

    std::erase_if(modules, std::not_fn(is_here));
    const auto holds_all = [&](const ModuleBase* unit) {
      return std::ranges::all_of(modules, [&](const ModuleBase* module) { return is_inside(module, unit); });
    };
    entry.unit = std::ranges::find_if(plan.units | std::views::reverse, holds_all).base() - plan.units.begin() - 1;
  }
  return plan;
}

}  // namespace quern::dist
