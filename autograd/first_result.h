#pragma once

#include <quern/core/tensor.h>

namespace quern {

/// A few elements of one result of a recomputed region's first run. They show a change that no tensor's version does,
/// such as that of a number which the function captures by reference.
class FirstResult {
 public:
  explicit FirstResult(const Tensor& result);

  /// It does not wait for the device, so the next read throws a difference in values.
  void require_same(const Tensor& second) const;

 private:
  Shape shape_;
  bool has_gradient_;
  Tensor sample_;  ///< absent where runs may differ anyway, and in a capture, which repeats an eager run
};

}  // namespace quern
