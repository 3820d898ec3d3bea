#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include <fmt/ranges.h>

#include <quern/autograd/ops/gemm.h>
#include <quern/core/raw.h>
#include <quern/nn/lora.h>

namespace quern::nn {
namespace {

using Names = std::vector<std::string>;
using Paths = std::set<std::string>;

constexpr std::string_view all_linear = "all-linear";

/// What PEFT would call the module of a weight: "mlp.up_proj" for "mlp.up_proj.weight".
std::string path_of(const std::string& name) {
  return name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name;
}

bool matches(const std::string& target, const std::string& path) {
  return path.ends_with(target) && (path.size() == target.size() || path[path.size() - target.size() - 1] == '.');
}

Paths matching(const std::string& target, const Paths& paths) {
  Paths found;
  std::ranges::copy_if(paths, std::inserter(found, found.end()),
                       [&](const auto& path) { return matches(target, path); });
  return found;
}

Paths projections_of(ModuleBase& model) {
  Paths paths;
  for (const JointLinear* product : JointLinear::all_in(model)) {
    for (const Parameter& weight : product->weights()) paths.insert(path_of(weight.name()));
  }
  return paths;
}

Paths matrices_except(ModuleBase& model, const Paths& excepted) {
  Paths paths;
  for (const ModuleBase* module : model.modules()) {
    for (const auto& [name, parameter] : module->own_parameters()) {
      if (parameter.shape().rank() > 1 && !excepted.contains(path_of(name))) paths.insert(path_of(name));
    }
  }
  return paths;
}

/// The shortest targets that match all of `wanted`, and no other matrix.
Names targets_for(ModuleBase& model, const Paths& wanted) {
  const auto endings = [](std::string_view path) {
    std::vector<std::string_view> all;
    for (size_t i = path.size(); i-- > 0;) {
      if (i == 0 || path[i - 1] == '.') all.push_back(path.substr(i));
    }
    return all;
  };
  const Paths others = matrices_except(model, wanted);
  std::set<std::string_view> taken;
  for (const std::string& path : others) std::ranges::copy(endings(path), std::inserter(taken, taken.end()));
  Paths targets;
  for (const std::string& path : wanted) {
    const auto choices = endings(path);
    const auto free = std::ranges::find_if(choices, [&](std::string_view ending) { return !taken.contains(ending); });
    targets.emplace(free == choices.end() ? std::string_view(path) : *free);
  }
  return {targets.begin(), targets.end()};
}

Names default_targets(const Paths& projections) {
  Names targets{"q_proj", "v_proj", "c_attn", "q_b_proj", "kv_b_proj"};
  std::erase_if(targets, [&](const std::string& target) { return matching(target, projections).empty(); });
  return targets;
}

Paths choose_projections(ModuleBase& model, const Names& given) {
  const Paths projections = projections_of(model);
  if (projections.empty())
    reject("LoRA adapts an nn::Linear or a part of an nn::JointLinear, and the model has neither");
  const auto refuse = [&](const std::string& fault) {
    reject("{}. The targets can be {} or {}", fault, fmt::join(targets_for(model, projections), ", "), all_linear);
  };
  const Names targets = given.empty() ? default_targets(projections) : given;
  if (targets.empty()) refuse("this model has no default target_modules");

  const Paths others = matrices_except(model, projections);
  Paths chosen;
  for (const std::string& target : targets) {
    if (const Paths unfit = matching(target, others); !unfit.empty())
      refuse(fmt::format("\"{}\" matches {}, which LoRA cannot adapt", target, *unfit.begin()));
    Paths found = target == all_linear ? projections : matching(target, projections);
    if (found.empty()) refuse(fmt::format("\"{}\" matches no projection", target));
    chosen.merge(found);
  }
  return chosen;
}

void adapt(JointLinear& product, const Paths& chosen, const LoraOptions& options) {
  const Init init = Init::uniform(1 / std::sqrt(static_cast<double>(product.in())));
  Adapters adapters{.alpha = options.alpha.value_or(static_cast<double>(options.r)), .dropout = options.dropout};
  std::vector<JointLinear::Part> adapted;
  int64_t column = 0;
  for (const auto& [part, weight] : std::views::zip(product.parts(), product.weights())) {
    if (chosen.contains(path_of(weight.name()))) {
      const Parameter a = product.owner().add_parameter(part.prefix + "lora_A.weight", {options.r, product.in()}, init);
      adapters.parts.push_back({.a = a, .first_column = column});
      adapted.push_back(part);
    }
    column += part.out;
  }
  // Declared after all the As, which so follow each other in memory.
  for (size_t i = 0; const auto& [prefix, out] : adapted) {
    adapters.parts[i++].b =
        product.owner().add_parameter(prefix + "lora_B.weight", {out, options.r}, Init::constant(0));
  }
  product.set_adapters(std::move(adapters));
}

}  // namespace

void apply_lora(ModuleBase& model, const LoraOptions& options) {
  require(options.r > 0, "LoRA: r must be above 0, not {}", options.r);
  require(std::isfinite(options.alpha.value_or(1)) && options.alpha.value_or(1) > 0,
          "LoRA: alpha must be finite and above 0, not {}", options.alpha.value_or(1));
  require(options.dropout >= 0 && options.dropout < 1, "LoRA: the dropout {} is not in [0, 1)", options.dropout);
  require(model.store() == nullptr, "LoRA: the model already has memory; apply it before initializing or sharding");
  require(adapted_weights(model).empty(), "LoRA: {} already has adapters", model.label());
  const Paths chosen = choose_projections(model, options.target_modules);
  for (const Parameter& parameter : model.parameters()) parameter.freeze();
  for (JointLinear* product : JointLinear::all_in(model)) adapt(*product, chosen, options);
}

Tensor AdaptedWeight::merged() const {
  Tensor sum = weight.full();
  const Tensor up = b.full() * (alpha / static_cast<double>(a.shape()[0]));
  const Tensor down = a.full();
  gemm(transposed ? raw::transpose(down) : up, transposed ? raw::transpose(up) : down, sum, sum);
  return sum;
}

std::vector<AdaptedWeight> adapted_weights(ModuleBase& model) {
  std::vector<AdaptedWeight> all;
  for (const JointLinear* product : JointLinear::all_in(model)) {
    const auto& [parts, alpha, dropout] = product->adapters();
    int64_t column = 0;
    for (size_t i = 0; i < product->parts().size(); column += product->parts()[i++].out) {
      if (const auto part = std::ranges::find(parts, column, &Adapter::first_column); part != parts.end())
        all.push_back({product->weights()[i], product->transposed(), part->a, part->b, alpha, dropout});
    }
  }
  return all;
}

std::vector<std::string> adapted_targets(ModuleBase& model) {
  Paths paths;
  for (const AdaptedWeight& adapted : adapted_weights(model)) paths.insert(path_of(adapted.weight.name()));
  return targets_for(model, paths);
}

}  // namespace quern::nn
