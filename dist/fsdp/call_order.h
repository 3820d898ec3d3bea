#pragma once

#include <functional>
#include <string>
#include <vector>

#include <quern/dist/mesh.h>
#include <quern/nn/module.h>

namespace quern::dist {

/// Checks that all ranks of a stage call the same units in the same order. Otherwise, if the units are of one size,
/// each would compute with pieces of another's weights. Each call is checked before it gathers.
class CallOrder {
 public:
  explicit CallOrder(Mesh mesh);

  /// World::agree, about this model.
  bool agree(Statement statement) const;
  /// Call it after adding the hooks that gather.
  void watch(nn::ModuleBase& unit);
  /// All ranks must make the same call, and those that exchange activations must have inputs of the same shapes.
  void announce(const std::string& call, const Tensors& inputs) const;
  /// Runs `work`, which only the ranks of one stage do alike.
  void run(const std::function<void()>& work) const;
  /// The same for a Step's passes.
  void run_schedule(const std::function<void()>& passes);

 private:
  void enter(nn::Call& call);
  void leave(const nn::Call& call);
  void enter_backward(const nn::Call& call) const;
  void agree_in_stage(Statement statement) const;
  bool has_stages() const { return mesh_.size({Axis::stage}) > 1; }

  Mesh mesh_;
  std::vector<int> stage_;  ///< the ranks of this one
  std::string subject_;
  int64_t forwards_ = 0;
  int64_t depth_ = 0;
  bool in_schedule_ = false;
};

}  // namespace quern::dist
