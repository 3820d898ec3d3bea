#include <quern/dist/graph_policy.h>

namespace quern::dist {
namespace {

/// For a hook that is not capturable.
GraphChoice safest_for(const nn::InstalledHooks& hook, const nn::ModuleBase& module, GraphMode wanted) {
  const std::string reason = fmt::format("a hook on {} is not declared capturable", module.label());
  if (hook.intervened) return {GraphMode::none, reason + ", and replaces tensors"};
  if (hook.kept_tensors && wanted == GraphMode::automatic) return {GraphMode::none, reason + ", and keeps tensors"};
  return {GraphMode::layer, reason};
}

}  // namespace

GraphChoice choose_graph_mode(const std::vector<nn::ModuleBase*>& modules, const std::string& obstacle,
                              GraphMode wanted) {
  if (wanted == GraphMode::none) return {};
  GraphChoice safest{obstacle.empty() ? GraphMode::step : GraphMode::none, obstacle};
  for (const nn::ModuleBase* module : modules) {
    if (wanted == GraphMode::automatic && !module->capturable()) {
      return {GraphMode::none, fmt::format("{} has not declared itself capturable", module->label())};
    }
    for (const auto& installed : module->hooks()) {
      if (!installed->hooks.capturable && safest.mode != GraphMode::none)
        safest = safest_for(*installed, *module, wanted);
    }
  }
  if (wanted == GraphMode::automatic) return safest;
  if (safest.mode != GraphMode::step && safest.mode != wanted) {
    reject("cuda_graph is {}, but {}; use {}", wanted == GraphMode::step ? "step" : "layer", safest.reason,
           safest.mode == GraphMode::layer ? "layer or auto" : "none or auto");
  }
  return {wanted};
}

}  // namespace quern::dist
