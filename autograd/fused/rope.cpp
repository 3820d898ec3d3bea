#include <quern/autograd/function.h>
#include <quern/autograd/fused.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/kernels/rope.h>
#include <quern/core/raw.h>

namespace quern {

Tensor rope(const Tensor& x, const Tensor& table, const RopeOptions& options) {
  require_floating("rope", x);
  require_same_device("rope", x, {table, options.query_norm, options.key_norm});
  const RopeSpec spec{options.query_heads, options.key_heads, static_cast<float>(options.eps)};
  require(x.rank() == 4 && x.size(3) % 2 == 0 && x.size(3) <= RopeSpec::max_head_dim,
          "rope: {} is not [batch, seq, heads, head_dim] with an even head_dim of at most {}", x,
          RopeSpec::max_head_dim);
  require(spec.query_heads > 0 && spec.key_heads >= 0 && spec.query_heads + spec.key_heads <= x.size(2),
          "rope: {} does not hold {} query and {} key heads", x, spec.query_heads, spec.key_heads);
  const Shape by_token = x.shape().without(2);
  require(table && table.dtype() == DType::f32 && (table.shape() == by_token || table.shape() == by_token.without(0)),
          "rope: the table for {} must be f32[seq, head_dim] or f32[batch, seq, head_dim], not {}", x, table);
  const bool normed = options.query_norm || options.key_norm;
  const auto norm_weight = [&](const Tensor& weight) {
    if (!normed) return Saved();
    require(weight && weight.shape() == Shape{x.size(3)} && weight.dtype() == x.dtype(),
            "rope: the norm weight {} does not fit {}", weight, x);
    return Saved(raw::contiguous(weight));
  };

  // With a row of the table for every token, the kernels see the batch as one long sample.
  const Shape shape = table.rank() == 2 ? x.shape() : x.shape().with(0, 1).with(1, x.size(0) * x.size(1));
  const auto as_samples = [shape](const Tensor& whole) { return raw::reshape(raw::contiguous(whole), shape); };
  const Tensor dense = as_samples(x);
  const Saved angles(raw::dense_rows(table));
  const Saved query_norm = norm_weight(options.query_norm);
  const Saved key_norm = norm_weight(options.key_norm);
  const Tensor y = raw::empty_like(x);
  kernels::rope(spec, dense, *angles, *query_norm, *key_norm, as_samples(y));

  auto backward = [spec, as_samples, angles, query_norm, key_norm, x = normed ? Saved(dense) : Saved()](
                      const Tensor& dy, Slots dx) {
    const Tensor gradient = raw::empty_like(dy);
    const Tensor sums = dx[1] || dx[2] ? Tensor::empty({2, dy.size(3)}, DType::f32, dy.device()) : Tensor();
    kernels::rope_backward(spec, *x, *angles, *query_norm, *key_norm, as_samples(dy), as_samples(gradient), sums);
    if (dx[0]) dx[0]->add(gradient);
    for (const int i : {0, 1}) {
      if (dx[i + 1]) dx[i + 1]->add(squeeze(raw::slice(sums, 0, i, i + 1), 0));
    }
  };
  return record("rope", {x, options.query_norm, options.key_norm}, y, backward);
}

}  // namespace quern
