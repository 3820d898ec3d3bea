#pragma once

#include <quern/core/kernel.h>

namespace quern {

/// Over the rows of contiguous [rows, width] tensors of one dtype. With `log`, y is the log of the softmax.
QUERN_KERNEL(softmax, In x, Out y, bool log)
QUERN_KERNEL(softmax_backward, In y, In dy, Out dx, bool log)

/// losses[row], f32, is the cross-entropy of logits[row, :] against targets[row], i32, or 0 where that is negative.
/// With `differentiate`, the logits are overwritten by the gradient of their row's loss.
/// Rows may be padded (strides[0] >= width). A target past the width is an error.
QUERN_KERNEL(cross_entropy, Out logits, In targets, Out losses, bool differentiate)
/// The same for the logits x weight', whose matrices are row-major. The gradient of a row's loss is its row of
/// `gradient` times its f32 in `scales`. The rows of `gradient` are padded to a multiple of 64.
QUERN_KERNEL(head_loss, In x, In weight, In targets, Out losses, Out gradient, Out scales)

}  // namespace quern
