#pragma once

#include <quern/autograd/pass.h>
#include <quern/autograd/random.h>
#include <quern/core/kernels/philox.h>

namespace quern {

/// A dropout mask, as the few numbers from which backward makes it again.
struct DrawnMask {
  DropoutMask mask;
  Tensor step;
};

/// Its probability is 0 in evaluation.
inline DrawnMask draw_mask(double probability, int64_t elements) {
  require(probability >= 0 && probability < 1, "dropout: the probability {} is not in [0, 1)", probability);
  if (probability == 0 || !current_pass().training) return {};
  const Draw draw = next_draw(elements);
  return {{static_cast<float>(probability), draw.key, draw.offset}, draw.step};
}

}  // namespace quern
