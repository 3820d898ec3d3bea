#pragma once

#include <quern/nn/borrowed.h>
#include <quern/nn/module.h>

namespace quern::nn {

class Router;

/// Counts, exactly, the tokens that a model's routers send to each expert in training, and moves the biases of those
/// that balance by bias. It counts in a hook, after other hooks have replaced the choices. `dist::Step` has one; a
/// hand-written loop makes its own.
class Balancer {
 public:
  /// The model must have memory, and outlive this.
  explicit Balancer(ModuleBase& model);
  ~Balancer();
  Balancer(const Balancer&) = delete;
  Balancer& operator=(const Balancer&) = delete;

  /// True for a model without routers, for which there is nothing to call.
  bool empty() const { return routers_.empty(); }

  /// Starts counting afresh.
  void forget() const;
  /// Sums the step's counts over all processes, moves the biases where `applied` (see Optimizer::applied) is not 0,
  /// and starts counting afresh. Gives the largest load of any expert relative to an even one, as an f32 scalar.
  Tensor finish_step(const Tensor& applied);

 private:
  Tensor row_of(const Tensor& table, int64_t router) const;

  Borrowed<ModuleBase> model_;
  std::shared_ptr<Store> store_;
  std::vector<Router*> routers_;
  std::vector<HookHandle> hooks_;
  Tensor counts_;   ///< i32 [routers, the most experts that any has]
  Tensor experts_;  ///< f32 [routers, 1]: how many each has
};

}  // namespace quern::nn
