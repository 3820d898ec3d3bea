#include <quern/dist/graph_policy.h>

namespace quern::dist {

GraphChoice choose_graph_mode(nn::ModuleBase& model, const nn::Outsiders& outsiders, GraphMode wanted) {
  if (wanted == GraphMode::none) return {};
  GraphChoice safest{GraphMode::step};
  if (!outsiders.trained().empty())
    safest = {GraphMode::none, fmt::format("the model trains {}, which is not its own", outsiders.trained())};
  std::vector<nn::ModuleBase*> modules = model.modules();
  modules.append_range(outsiders.modules());
  for (const nn::ModuleBase* module : modules) {
    if (wanted == GraphMode::automatic && !module->capturable()) {
      return {GraphMode::none, fmt::format("{} has not declared itself capturable", module->label())};
    }
    for (const auto& installed : module->hooks()) {
      if (installed->hooks.capturable || safest.mode == GraphMode::none) continue;
      safest = {installed->intervened ? GraphMode::none : GraphMode::layer,
                fmt::format("a hook on {} is not declared capturable{}", module->label(),
                            installed->intervened ? ", and replaces tensors" : "")};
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
