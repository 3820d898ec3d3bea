#pragma once

#include <map>
#include <memory>
#include <set>

#include <quern/core/tensor.h>

namespace quern {

/// What the ops of a recomputed region read in its first run. The second must find those tensors unchanged wherever
/// they bear on a gradient.
class Reads {
 public:
  /// `record` calls it for each op of either run.
  void see(const char* op, const Tensors& inputs, const Tensors& outputs);
  void end_first_run();

 private:
  using Key = std::weak_ptr<const Storage>;

  bool has_changed(const Tensor& x) const;

  bool is_first_run_ = true;
  std::map<Key, int64_t, std::owner_less<>> versions_;
  std::set<std::weak_ptr<const GradientSlot>, std::owner_less<>> slots_;
  std::set<Key, std::owner_less<>> from_changed_;  ///< results of the second run that the first did not have
};

}  // namespace quern
