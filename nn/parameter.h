#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <quern/autograd/gradient.h>
#include <quern/core/kernels/philox.h>

namespace quern::nn {

/// A parameter's first values, as a function of the seed, its name and the element.
struct Init {
  Distribution distribution;
  int64_t zero_row = -1;

  static Init constant(double value) { return {{.center = static_cast<float>(value)}}; }
  static Init normal(double deviation) { return {{.spread = static_cast<float>(deviation)}}; }
  static Init uniform(double bound) { return {{.spread = static_cast<float>(bound), .normal = false}}; }
};

/// The elements of a flattened parameter that this process updates: all of them, unless the model is sharded.
struct Shard {
  int64_t begin = 0;
  Tensor master;        ///< f32; it may be empty
  Tensor compute;       ///< the bf16 copy that forward reads; absent where it reads the master
  Tensor gradient;      ///< f32; absent if frozen
  bool counted = true;  ///< true for just one of the processes that hold these same elements
};

/// What holds a model's parameters. This base is right for one process; `dist` overrides it.
class Store {
 public:
  virtual ~Store() = default;
  /// Whether this process holds all of every parameter.
  virtual bool is_whole() const { return true; }
  /// Fails unless all processes that share the model say the same. Each line is such as "reads w".
  virtual void announce(const std::string& /*call*/, const std::vector<std::string>& /*details*/) {}
  /// Completes the gradients of all shards.
  virtual void finish_gradients() {}
  /// Sums an f32 or i32 tensor, in place, over all processes that share the model.
  virtual void sum_over_processes(const Tensor& /*x*/) {}
  virtual void max_over_processes(const Tensor& /*x*/) {}

  /// How often any of its weights has been set from outside, and not by an optimizer.
  int64_t assignments = 0;
  int64_t optimizers = 0;                                                ///< that have been made for it
  std::shared_ptr<int64_t> contributions = std::make_shared<int64_t>();  ///< of backwards to its gradients
};

/// One handle for life. Copies are the same parameter, which is how weights are tied. It gets its memory later,
/// from `nn::initialize` or `dist::fully_shard`.
class Parameter {
 public:
  /// An absent parameter, whose value is an absent tensor.
  Parameter() = default;
  Parameter(std::string name, const Shape& shape, const Init& init);
  Parameter(const Parameter&) = default;
  /// Not to a temporary, where `b.weight() = a.weight()` would look like tying.
  Parameter& operator=(const Parameter&) & = default;

  explicit operator bool() const { return state_ != nullptr; }
  bool operator==(const Parameter&) const = default;

  /// Its path from the root, such as "model.layers.0.mlp.up_proj.weight".
  const std::string& name() const { return state().name; }
  const Shape& shape() const { return state().shape; }
  bool trainable() const { return !frozen() && !is_state(); }
  bool frozen() const { return state().frozen; }
  /// See ModuleBase::add_state.
  bool is_state() const { return state().is_state; }
  /// Only before it has memory.
  void freeze() const;

  /// For computing with. A sharded parameter can be read only inside a call of its unit.
  Tensor value() const;
  operator Tensor() const { return value(); }  // NOLINT(google-explicit-constructor)

  /// A copy of the whole f32 master. It has no gradient, so a loss can use that of a trainable one only detached.
  /// On a sharded model, all processes must call this and the next together.
  Tensor full() const;
  /// A copy of the gradient so far. From an update until the model's next backward, it is the one that was used,
  /// unclipped. A sharded model has none inside a pass.
  Tensor full_gradient() const;
  /// Sets the master and its compute copy from the whole parameter. All processes must call it, with the same values,
  /// and are compared.
  void assign(const Tensor& whole) const;

  // For optimizers and loaders, which keep the processes in step themselves.

  /// Like `assign`, from this process's own elements, even if it has none.
  void assign_shard(const Tensor& part) const;
  const Shard& shard() const;
  Store& store() const;
  /// Zeroes the shard's gradient if backward never reached it. Call it after `Store::finish_gradients`.
  void settle_gradient() const;
  /// The next backward starts from zero.
  void clear_gradient() const;
  /// Says that a graph has left a gradient in the shard.
  void mark_gradient_present() const { slot().set_written(true); }
  /// Tells autograd and gathered copies that an optimizer has changed the shard, and clears the gradient.
  void mark_stepped(int64_t optimizer) const;
  /// The number of the optimizer that has used the gradient, if the model has had no backward since.
  std::optional<int64_t> gradient_used_by() const;
  /// Tells them that it was set from outside, which `assignments` counts.
  void mark_assigned() const;
  int64_t assignments() const { return state().assignments; }

 private:
  friend class FlatParameters;
  friend class ModuleBase;

  struct State {
    std::string name;
    Shape shape;
    Init init;
    bool frozen = false;
    bool is_state = false;
    int64_t assignments = 0;
    std::optional<int64_t> stepped_by;  ///< the optimizer whose update cleared the gradient, if one did
    int64_t stepped_at = 0;             ///< the store's contributions then
    Tensor value;                       ///< over a storage that is bound to wherever the whole values are
    Tensor gradient;                    ///< likewise
    Shard shard;
    std::weak_ptr<Store> store;
  };

  State& state() const;
  State& placed() const;
  GradientSlot& slot() const { return *placed().value.origin().slot; }
  Tensor assemble(const Tensor& part) const;

  std::shared_ptr<State> state_;
};

using Parameters = std::vector<Parameter>;

}  // namespace quern::nn
