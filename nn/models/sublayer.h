#pragma once

#include <quern/nn/model.h>

namespace quern::nn {

/// Where a block's tokens stand. Both members are the Batch's, and are usually absent.
struct Context {
  Tensor positions;
  KvCache* cache = nullptr;

  auto tensors() { return std::tie(positions); }

  /// The positions as rows of a table: padding takes the first.
  Tensor table_rows() const { return cast(relu(cast(positions, DType::f32)), DType::i32); }
};

/// One half of a block. Its result has the residual added to it, if one is given.
using Sublayer = ModuleOf<Tensor(const Tensor& x, const Tensor& residual, const Context& context)>;

}  // namespace quern::nn
