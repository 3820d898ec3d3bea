#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>

#include <quern/autograd/first_result.h>

namespace quern {

/// What the ops of a recomputed region read in its first run. The second must find those tensors unchanged wherever
/// they bear on a gradient, and add the same auxiliary losses.
class Reads {
 public:
  /// `outer` is of the region in which the first run takes place, if any.
  explicit Reads(Reads* outer) : outer_(outer) {}

  /// `record` calls it for each op of either run.
  void see(const char* op, const Tensors& inputs, const Tensors& outputs);
  void see_auxiliary_loss(const Tensor& loss);
  void end_first_run();
  void end_second_run() const;

 private:
  using Key = std::weak_ptr<const Storage>;

  bool has_changed(const Tensor& x) const;

  Reads* outer_;
  bool is_first_run_ = true;
  std::deque<FirstResult> losses_;  ///< that the second run has yet to add
  std::map<Key, int64_t, std::owner_less<>> versions_;
  std::set<std::weak_ptr<const GradientSlot>, std::owner_less<>> slots_;
  std::set<Key, std::owner_less<>> from_changed_;  ///< results of the second run that the first did not have
};

}  // namespace quern
