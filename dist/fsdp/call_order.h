#pragma once

#include <functional>
#include <string>
#include <vector>

#include <quern/dist/mesh.h>
#include <quern/nn/module.h>

namespace quern::dist {

/// Checks that all ranks of a stage call the same units in the same order. Otherwise they would hang or, if the units
/// are of one size, each compute with pieces of another's weights.
class CallOrder {
 public:
  using Calls = std::vector<std::string>;

  explicit CallOrder(Mesh mesh) : mesh_(std::move(mesh)) {}

  /// Call it after adding the hooks that gather. Outside a schedule, an outermost call is checked as it ends.
  void watch(nn::ModuleBase& unit);
  /// All ranks must make the same call, and those that exchange activations must have inputs of the same shapes.
  void announce(const std::string& call, const Tensors& inputs) const;
  /// For a schedule, in which ranks reach their calls at different times: gives those of `passes`, to check later.
  Calls collect(const std::function<void()>& passes);
  void check(const Calls& calls) const;
  bool in_schedule() const { return in_schedule_; }

 private:
  void enter(const nn::Call& call);
  void leave(const nn::Call& call);
  void enter_backward(const nn::Call& call);
  void start_by_hand(const nn::Call& call);

  Mesh mesh_;
  Calls calls_;
  int64_t depth_ = 0;
  int64_t backward_depth_ = 0;
  bool in_schedule_ = false;
};

}  // namespace quern::dist
