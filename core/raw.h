// Views and copies that autograd does not see: their results want no gradient. For writing ops and optimizers.
#pragma once

#include <span>

#include <quern/core/tensor.h>

namespace quern::raw {

/// A view where the strides allow one, else a copy. One size may be -1.
Tensor reshape(const Tensor& x, const Shape& shape);
/// [everything else, last dimension].
Tensor as_rows(const Tensor& x);
/// The same, made contiguous.
Tensor dense_rows(const Tensor& x);
Tensor slice(const Tensor& x, int dim, int64_t begin, int64_t end);
Tensor permute(const Tensor& x, const Shape& order);
Tensor transpose(const Tensor& x, int a = -2, int b = -1);
Tensor expand(const Tensor& x, const Shape& shape);
/// One view of `parts` stacked along dimension 0 if they follow each other in memory, else an absent tensor.
/// Its writes are counted apart from theirs, so it is the parts that an op saves for backward. So too for the next.
Tensor join(std::span<const Tensor> parts);
/// One view of contiguous `parts` along a new dimension 0 if they are evenly spaced in memory, else an absent tensor.
Tensor join_spaced(std::span<const Tensor> parts);

/// Broadcasts and converts `from` as needed. The two may overlap.
void copy(const Tensor& from, const Tensor& to);
void fill(const Tensor& x, double value);
/// Exact for i32.
void add_to(const Tensor& total, const Tensor& x);

Tensor empty_like(const Tensor& x);
Tensor clone(const Tensor& x);
/// These three return `x`'s own elements when there is nothing to do.
Tensor contiguous(const Tensor& x);
Tensor cast(const Tensor& x, DType dtype);
Tensor move_to(const Tensor& x, Device device);

/// Of the elements' bits, for comparing between the processes of one job. It waits for the device.
size_t hash(const Tensor& x);

}  // namespace quern::raw
