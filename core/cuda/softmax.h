#pragma once

#include <quern/core/kernels/softmax.h>

namespace quern::cuda {

/// `cross_entropy`, unless `wanted` is there and holds 0 on the device.
void cross_entropy_if(const int32_t* wanted, const Out& logits, const In& targets, const Out& losses,
                      bool differentiate);

}  // namespace quern::cuda
