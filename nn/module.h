#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <quern/autograd/ops.h>
#include <quern/autograd/tape.h>
#include <quern/nn/flat_parameters.h>
#include <quern/nn/hooks.h>
#include <quern/nn/tensor_list.h>

namespace quern::nn {

class JointLinear;

/// What all modules share, whatever their signature: children, parameters and hooks.
class ModuleBase {
 public:
  template <class M>
  using List = std::vector<std::reference_wrapper<M>>;

  ModuleBase() = default;
  ModuleBase(const ModuleBase&) = delete;
  ModuleBase& operator=(const ModuleBase&) = delete;
  virtual ~ModuleBase() = default;

  // Building. A name may contain dots.

  template <class M, class... Args>
  M& add(const std::string& name, Args&&... args) {
    auto child = std::make_unique<M>(std::forward<Args>(args)...);
    M& result = *child;
    adopt(name, std::move(child));
    return result;
  }
  /// Children "name.0", "name.1" and so on. Modules whose names end in a number are the model's blocks.
  template <class M, class... Args>
  List<M> add_list(const std::string& name, int64_t count, const Args&... args) {
    List<M> list;
    for (int64_t i = 0; i < count; ++i) list.emplace_back(add<M>(name + "." + std::to_string(i), args...));
    return list;
  }
  Parameter add_parameter(const std::string& name, const Shape& shape, const Init& init);
  /// A parameter that no optimizer trains: f32, whole on every process, and changed in place by its owner.
  Parameter add_state(const std::string& name, const Shape& shape, const Init& init);
  /// Uses another module's parameter here too. It keeps its first name; `name` is its alias in files.
  Parameter tie(const std::string& name, const Parameter& parameter);

  // Looking

  /// From the root, whose own path is empty.
  const std::string& path() const { return path_; }
  /// The path, or "the root".
  std::string label() const { return path_.empty() ? "the root" : path_; }
  ModuleBase* parent() const { return parent_; }
  /// This module and all below it, parents first.
  std::vector<ModuleBase*> modules();
  /// The outermost modules below this one whose paths end in a match of the glob. None is an error.
  std::vector<ModuleBase*> find(std::string_view glob);
  std::vector<ModuleBase*> blocks();
  /// Of this module and all below it, each once, in the order of declaring.
  Parameters parameters();
  /// This module's own, by their full names here. A tied one stands under its alias.
  std::vector<std::pair<std::string, Parameter>> own_parameters() const;

  // Behaviour

  HookHandle add_hooks(Hooks hooks);
  const HookList& hooks() const { return *hooks_; }
  /// Expires with the module.
  std::weak_ptr<const void> lifetime() const { return hooks_; }
  /// Keeps only the inputs of each call, and runs `forward` again in backward. This module's hooks still fire once.
  void set_recompute(bool recompute) { recompute_ = recompute; }
  bool recomputes() const { return recompute_; }
  bool capturable() const { return capturable_; }

  /// Null until the model, whose root this must be, has memory.
  const std::shared_ptr<Store>& store() const { return store_; }
  void set_store(std::shared_ptr<Store> store);

 protected:
  using Body = std::function<Tensors(const Tensors&)>;

  /// Promises that `forward` launches the same work on every call with the same shapes, on the same tensors besides
  /// its arguments, reads no tensor's values and does nothing else on the host. Only then is it put in a graph unasked.
  void declare_capturable() { capturable_ = true; }
  Tensors invoke(Tensors inputs, const Body& body);
  /// `recompute`, for a `body` that uses this module.
  Tensors run_recomputed(const Tensors& inputs, const Body& body) const;

 private:
  friend class JointLinear;

  struct OwnParameter {
    std::string name;
    Parameter parameter;
    bool tied;
  };

  void adopt(const std::string& name, std::unique_ptr<ModuleBase> child);
  void require_no_memory(const std::string& newcomer) const;
  void rename();
  std::string full_name(const std::string& name) const;
  std::vector<ModuleBase*> outermost(const std::function<bool(const std::string& path)>& matches);
  Tensors run_hooked(Tensors inputs, const Body& body);
  Tensors run_body(const Tensors& inputs, const Body& body);

  std::string name_;
  std::string path_;
  uint64_t name_key_ = 0;
  ModuleBase* parent_ = nullptr;
  std::vector<std::unique_ptr<ModuleBase>> children_;
  std::vector<OwnParameter> parameters_;
  std::vector<std::weak_ptr<JointLinear>> products_;
  std::shared_ptr<HookList> hooks_ = std::make_shared<HookList>();
  std::shared_ptr<Store> store_;
  int64_t latest_tape_ = 0;
  bool recompute_ = false;
  bool capturable_ = false;
};

template <class Signature>
class ModuleOf;

/// A module with its own signature. The call operator is the only way in, so no hook can be passed by.
template <class Result, class... Args>
class ModuleOf<Result(Args...)> : public ModuleBase {
 public:
  Result operator()(Args... args) {
    std::tuple<Held<Args>...> hollow(args...);
    Tensors inputs = extract_tensors(hollow);
    const auto result = std::make_shared<std::optional<Result>>();
    const Tensors outputs = invoke(std::move(inputs), [this, hollow, result](const Tensors& tensors) {
      auto arguments = hollow;
      insert_tensors(arguments, tensors);
      return extract_tensors(result->emplace(std::apply([this](auto&... all) { return forward(all...); }, arguments)));
    });
    insert_tensors(*result, outputs);
    return std::move(**result);
  }

 private:
  /// Arguments are copied, for hooks to replace and for recomputation to reuse, unless they are there to be changed.
  template <class A, class Value = std::remove_cvref_t<A>>
  using Held = std::conditional_t<std::is_same_v<A, Value&> || !std::is_copy_constructible_v<Value>,
                                  std::reference_wrapper<std::remove_reference_t<A>>, Value>;

  virtual Result forward(Args... args) = 0;
};

using Module = ModuleOf<Tensor(const Tensor&)>;

/// Gives an unsharded model its memory and first values.
void initialize(ModuleBase& model, const Placement& placement = {});

/// Those with a name, or an alias, that matches the glob. None is an error.
Parameters parameters_matching(ModuleBase& model, std::string_view glob);
/// Freezes them. Call it before the model has memory.
void freeze(ModuleBase& model, std::string_view glob);

/// The feed-forward layers and experts inside `module` drop their largest activation, and repeat one product for it.
HookHandle recompute_selectively(ModuleBase& module);

}  // namespace quern::nn
