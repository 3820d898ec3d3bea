#include <algorithm>

#include <fnmatch.h>

#include <quern/autograd/blame.h>
#include <quern/autograd/random.h>
#include <quern/autograd/recompute.h>
#include <quern/core/graph.h>
#include <quern/nn/hooked_call.h>
#include <quern/nn/module.h>
#include <quern/nn/outsiders.h>

namespace quern::nn {
namespace {

bool matches_glob(const std::string& glob, const std::string& text) {
  return fnmatch(glob.c_str(), text.c_str(), 0) == 0;
}

}  // namespace

// The tree

std::string ModuleBase::full_name(const std::string& name) const { return path_.empty() ? name : path_ + "." + name; }

void ModuleBase::adopt(const std::string& name, std::unique_ptr<ModuleBase> child) {
  require(!name.empty() && std::ranges::none_of(children_, [&](const auto& other) { return other->name_ == name; }),
          "a child module needs a name of its own, not \"{}\"", name);
  const auto has_parameters = [](const ModuleBase* module) { return !module->parameters_.empty(); };
  if (std::ranges::any_of(child->modules(), has_parameters)) require_no_memory(name);
  child->name_ = name;
  child->name_key_ = key_of(name);
  child->parent_ = this;
  children_.emplace_back(std::move(child))->rename();
}

void ModuleBase::require_no_memory(const std::string& newcomer) const {
  for (const ModuleBase* above = this; above != nullptr; above = above->parent_) {
    require(!above->store_, "{} comes too late: add it before the model is initialized or sharded",
            full_name(newcomer));
  }
}

void ModuleBase::rename() {
  path_ = parent_->full_name(name_);
  for (const auto& [name, parameter, tied] : parameters_) {
    if (!tied) parameter.state().name = full_name(name);
  }
  for (const auto& child : children_) child->rename();
}

Parameter ModuleBase::add_parameter(const std::string& name, const Shape& shape, const Init& init) {
  require_no_memory(name);
  return parameters_.emplace_back(OwnParameter{name, Parameter(full_name(name), shape, init), false}).parameter;
}

Parameter ModuleBase::add_state(const std::string& name, const Shape& shape, const Init& init) {
  Parameter parameter = add_parameter(name, shape, init);
  parameter.state().is_state = true;
  return parameter;
}

Parameter ModuleBase::tie(const std::string& name, const Parameter& parameter) {
  require(static_cast<bool>(parameter), "{} cannot be tied to an absent parameter", name);
  require(!std::ranges::contains(parameters_, name, &OwnParameter::name),
          "{} exists already, and cannot be tied; write a module that computes with the tied parameter",
          full_name(name));
  return parameters_.emplace_back(OwnParameter{name, parameter, true}).parameter;
}

std::vector<ModuleBase*> ModuleBase::modules() {
  std::vector<ModuleBase*> all{this};
  for (const auto& child : children_) all.append_range(child->modules());
  return all;
}

std::vector<ModuleBase*> ModuleBase::outermost(const std::function<bool(const std::string& path)>& matches) {
  std::vector<ModuleBase*> found;
  for (const auto& child : children_) {
    std::ranges::copy(matches(child->path_) ? std::vector{child.get()} : child->outermost(matches),
                      std::back_inserter(found));
  }
  return found;
}

std::vector<ModuleBase*> ModuleBase::find(std::string_view glob) {
  const std::string whole(glob);
  auto found =
      outermost([&](const std::string& path) { return matches_glob(whole, path) || matches_glob("*." + whole, path); });
  require(!found.empty(), "no module below {} matches \"{}\"", label(), glob);
  return found;
}

std::vector<ModuleBase*> ModuleBase::blocks() {
  return outermost([](const std::string& path) {
    return path.find_first_not_of("0123456789", path.rfind('.') + 1) == std::string::npos;
  });
}

Parameters ModuleBase::parameters() {
  Parameters all;
  std::map<std::string_view, Parameter> seen;
  for (const ModuleBase* module : modules()) {
    for (const OwnParameter& own : module->parameters_) {
      const auto [entry, is_new] = seen.emplace(own.parameter.name(), own.parameter);
      require(entry->second == own.parameter, "two parameters are named {}", entry->first);
      if (is_new) all.push_back(own.parameter);
    }
  }
  return all;
}

std::vector<std::pair<std::string, Parameter>> ModuleBase::own_parameters() const {
  std::vector<std::pair<std::string, Parameter>> named;
  named.reserve(parameters_.size());
  for (const OwnParameter& own : parameters_) named.emplace_back(full_name(own.name), own.parameter);
  return named;
}

// Calling

HookHandle ModuleBase::add_hooks(Hooks hooks) {
  require(!Graph::replaying(),
          "a hook cannot add hooks to {} between the pieces of a graph; do that between steps, or run without graphs",
          label());
  const auto is_innermost = [](const auto& installed) { return installed->hooks.innermost; };
  const auto position = hooks.outermost ? hooks_->begin() : std::ranges::find_if(*hooks_, is_innermost);
  return {hooks_, *hooks_->insert(position, std::make_shared<InstalledHooks>(InstalledHooks{std::move(hooks)}))};
}

Tensors ModuleBase::invoke(Tensors inputs, const Body& body) {
  Outsiders::note_call(*this);
  Pass& pass = current_pass();
  const Override tape(pass.tape, pass.records ? Tape::current() : pass.tape);
  Frame& caller = pass.frames.back();
  pass.frames.push_back(
      {.path = path_, .key = derive_key(derive_key(~caller.key, name_key_), caller.calls[name_key_]++)});
  const ScopeExit pop([&] { pass.frames.pop_back(); });

  return blaming(nullptr, path_,
                 [&] { return hooks_->empty() ? run_body(inputs, body) : run_hooked(std::move(inputs), body); });
}

Tensors ModuleBase::run_hooked(Tensors inputs, const Body& body) {
  const Pass& pass = current_pass();
  const Call call{.module = *this,
                  .phase = pass.phase(),
                  .microbatch = pass.microbatch,
                  .recorded = pass.records,
                  .repeated = pass.records && std::exchange(latest_tape_, pass.tape->serial()) == pass.tape->serial()};
  return std::make_shared<HookedCall>(call, hooks_)->forward(std::move(inputs), [&](const Tensors& hooked) {
    return run_body(hooked, body);
  });
}

Tensors ModuleBase::run_body(const Tensors& inputs, const Body& body) {
  return recompute_ ? run_recomputed(inputs, body) : body(inputs);
}

Tensors ModuleBase::run_recomputed(const Tensors& inputs, const Body& body) const {
  auto guarded = [body, alive = std::weak_ptr(hooks_)](const Tensors& tensors) {
    require(!alive.expired(), "a module was destroyed before the backward of its call");
    return body(tensors);
  };
  Tensors outputs = recompute(std::move(guarded), inputs);
  require(!outputs.empty(), "{} cannot be recomputed: its result shows no tensors", label());
  return outputs;
}

// Memory

void ModuleBase::set_store(std::shared_ptr<Store> store) {
  require(parent_ == nullptr, "{} is not a root: initialize or shard the whole model", path_);
  require(store_ == nullptr, "this model already has memory: it is initialized or sharded once");
  store_ = std::move(store);
}

void initialize(ModuleBase& model, const Placement& placement) {
  model.set_store(std::make_shared<Store>());
  place_whole(model.parameters(), placement, model.store());
}

Parameters parameters_matching(ModuleBase& model, std::string_view glob) {
  Parameters matches;
  for (const ModuleBase* module : model.modules()) {
    for (const auto& [name, parameter] : module->own_parameters()) {
      if (matches_glob(std::string(glob), name)) matches.push_back(parameter);
    }
  }
  if (matches.empty()) reject("\"{}\" matches no parameter's name", glob);
  return matches;
}

void freeze(ModuleBase& model, std::string_view glob) {
  std::ranges::for_each(parameters_matching(model, glob), &Parameter::freeze);
}

HookHandle recompute_selectively(ModuleBase& module) {
  const auto enter = [](Call& call) { call.state = std::exchange(current_pass().economy.recompute_hidden, true); };
  const auto leave = [](Call& call) { current_pass().economy.recompute_hidden = std::any_cast<bool>(call.state); };
  return module.add_hooks({.pre_forward = enter, .post_forward = leave, .capturable = true});
}

}  // namespace quern::nn
