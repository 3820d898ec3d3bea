// Every kernel at odd sizes, and at sizes that reach its vector, multi-block and multi-stage paths.
#include <tuple>

#include <quern/core/kernels/attention.h>
#include <quern/core/kernels/elementwise.h>
#include <quern/core/kernels/index.h>
#include <quern/core/kernels/matmul.h>
#include <quern/core/kernels/norm.h>
#include <quern/core/kernels/optimizer.h>
#include <quern/core/kernels/products.h>
#include <quern/core/kernels/random.h>
#include <quern/core/kernels/reduce.h>
#include <quern/core/kernels/rope.h>
#include <quern/core/kernels/softmax.h>

#include "kernel_rig.h"

namespace quern::testing {
namespace {

const Rig::Options f32{.dtype = DType::f32};
const Rig::Options i32{.dtype = DType::i32};
const Rig::Options near_one{.distribution = {.center = 1, .spread = 0.5F, .normal = false}};

Tensors elementwise(Rig& rig, const Shape& shape, int64_t padding) {
  const Tensor a = rig.input(shape, {.padding = padding});
  const Tensor b = rig.input(shape);
  const Tensor row = raw::expand(rig.input({shape[-1]}, f32), shape);
  const Tensor column = raw::expand(rig.input(shape.with(-1, 1)), shape);
  const Tensor transposed = raw::transpose(rig.input({shape[2], shape[1], shape[0]}), 0, 2);
  Tensors y;
  const auto next = [&] { return y.emplace_back(rig.output(shape, {.padding = padding})); };
  kernels::unary(fn::GeluTanh{}, a, next());
  kernels::unary_backward(fn::Silu{}, a, b, next());
  kernels::binary(fn::Multiply{}, a, b, next());
  kernels::binary(fn::Subtract{}, column, row, next());
  kernels::ternary(fn::MultiplyAdd{}, a, b, transposed, next());
  kernels::copy(transposed, next());
  kernels::copy(a, y.emplace_back(rig.output(shape, f32)));
  kernels::copy(a, y.emplace_back(rig.output(shape, i32)));
  kernels::fill(-2.5, next());
  kernels::iota(y.emplace_back(rig.output({shape.numel()}, i32)));
  const Tensor total = y.emplace_back(rig.input(shape, f32));
  kernels::binary(fn::Add{}, total, b, total);
  return y;
}

Tensors swiglu(Rig& rig, int64_t rows, int64_t width) {
  const Tensor x = rig.input({rows, 2 * width});
  Tensors y{rig.output({rows, width}), rig.output(x.shape())};
  kernels::activate(Unit::swiglu, {.a = x}, {}, {}, {}, {.rows = y[0]});
  kernels::activate_backward(Unit::swiglu, {.a = rig.input({rows, width})}, {}, x, {.rows = y[1]}, {}, {}, {});
  return y;
}

Tensors norm(Rig& rig, int64_t rows, int64_t width, bool center) {
  const NormSpec spec{.center = center};
  const Tensor x = rig.input({rows, width}, {.distribution = {.center = 1, .spread = 2}});
  const Tensor weight = rig.input({width}, near_one);
  const Tensor dy = rig.input(x.shape());
  Tensors y{rig.output(x.shape()), rig.output(x.shape()), rig.output({center ? 2 : 1, width}, f32),
            rig.output(x.shape())};
  kernels::norm(spec, x, weight, center ? rig.input({width}) : Tensor(), y[0]);
  kernels::norm_backward(spec, x, weight, dy, rig.input(x.shape()), y[1], y[2]);
  kernels::norm_backward(spec, x, weight, dy, {}, y[3], {});
  return y;
}

Tensors rope(Rig& rig, int64_t seq, int64_t dim, bool with_norm) {
  const RopeSpec spec{.query_heads = 4, .key_heads = 2};
  const Tensor x = rig.input({2, seq, 8, dim});
  const Tensor table = rig.input({seq, dim}, f32);
  const Tensor query = with_norm ? rig.input({dim}, near_one) : Tensor();
  const Tensor key = with_norm ? rig.input({dim}, near_one) : Tensor();
  Tensors y{rig.output(x.shape()), rig.output(x.shape())};
  const Tensor sums = with_norm ? y.emplace_back(rig.output({2, dim}, f32)) : Tensor();
  kernels::rope(spec, x, table, query, key, y[0]);
  kernels::rope_backward(spec, with_norm ? x : Tensor(), table, query, key, rig.input(x.shape()), y[1], sums);
  return y;
}

Tensors softmax(Rig& rig, int64_t rows, int64_t width) {
  const Shape shape{rows, width};
  const auto count = static_cast<float>(width);
  const Distribution probabilities{.center = 1 / count, .spread = 0.9F / count, .normal = false};
  const Distribution logs{.center = -std::log(count), .spread = 0.5F};
  Tensors y;
  for (const bool log : {false, true}) {
    kernels::softmax(rig.input(shape), y.emplace_back(rig.output(shape)), log);
    const Tensor result = rig.input(shape, {.distribution = log ? logs : probabilities});
    const Tensor dy = rig.input(shape);
    kernels::softmax_backward(result, dy, y.emplace_back(rig.output(shape)), log);
  }
  kernels::argmax(rig.input(shape), y.emplace_back(rig.output({rows}, i32)));
  return y;
}

Tensors cross_entropy(Rig& rig, int64_t rows, int64_t width, int64_t padding) {
  std::vector<int32_t> ids = random_ids({rows}, 1, 0, static_cast<int32_t>(width)).ints();
  ids[0] = static_cast<int32_t>(width - 1);
  ids[1] = -100;
  ids[2] = 0;
  const Tensor targets = rig.holding(Tensor::from_ints(ids, {rows}), i32);
  Tensors y;
  for (const bool differentiate : {false, true}) {
    const Tensor logits = y.emplace_back(rig.input({rows, width}, {.padding = padding, .distribution = {.spread = 2}}));
    kernels::cross_entropy(logits, targets, y.emplace_back(rig.output({rows}, f32)), differentiate);
  }
  return y;
}

/// Each row picks out a column of the weight, times a power of two, so that no dtype rounds the logits.
Tensors head_loss(Rig& rig, float amplitude) {
  constexpr int64_t rows = 300;
  constexpr int64_t width = 72;
  constexpr int32_t classes = 1003;
  std::vector<float> picks(rows * width);
  for (int64_t row = 0; row < rows; ++row) picks[row * width + row % width] = amplitude;
  std::vector<int32_t> ids = random_ids({rows}, 1, 0, classes).ints();
  ids[0] = classes - 1;
  ids[1] = -100;
  const Tensor x = rig.holding(Tensor::from(picks, {rows, width}), {});
  const Tensor losses = rig.output({rows}, f32);
  const Tensor scales = rig.output({rows}, f32);
  const Tensor gradient = raw::slice(rig.output({rows, 1024}), 1, 0, classes);
  kernels::head_loss(x, rig.input({classes, width}), rig.holding(Tensor::from_ints(ids, {rows}), i32), losses, gradient,
                     scales);
  kernels::binary(fn::Multiply{}, gradient, raw::expand(raw::reshape(scales, {rows, 1}), gradient.shape()), gradient);
  return {raw::cast(losses, x.dtype()), gradient};
}

/// Queries, keys and values are slices of one projection, and so are their gradients.
Tensors attention(Rig& rig, int64_t seq, int64_t heads, int64_t key_heads, int64_t dim, bool causal) {
  const AttentionSpec spec{.scale = 1 / std::sqrt(static_cast<float>(dim)), .causal = causal};
  const auto parts = [&](const Tensor& x) {
    return std::tuple(raw::slice(x, 2, 0, heads), raw::slice(x, 2, heads, heads + key_heads),
                      raw::slice(x, 2, heads + key_heads, x.size(2)));
  };
  const Shape packed{2, seq, heads + 2 * key_heads, dim};
  const auto [q, k, v] = parts(rig.input(packed));
  const auto [dq, dk, dv] = parts(rig.output(packed));
  const Tensor y = rig.output(q.shape());
  const Tensor stats = rig.output({2, heads, seq}, f32);
  kernels::attention(spec, {}, {}, q, k, v, y, stats);
  kernels::attention_backward(spec, {}, {}, q, k, v, y, stats, rig.input(q.shape()), dq, dk, dv);
  return {y, stats, dq, dk, dv};
}

Tensors sum(Rig& rig, const Shape& shape) {
  const Tensor x = rig.input(shape, near_one);  // a sum near 0 would have no relative precision
  const Shape result = shape.without(1);
  Tensors y{rig.output(result), rig.output(result, f32), rig.input(result, f32), rig.output({1}, f32),
            rig.input({1}, f32)};
  kernels::sum(x, y[0], false);
  kernels::sum(x, y[1], false);
  kernels::sum(x, y[2], true);
  kernels::sum_squares(rig.input({shape.numel()}, f32), y[3], false);
  kernels::sum_squares(rig.input({5}, f32), y[4], true);
  return y;
}

Tensors index(Rig& rig, int64_t count, int32_t rows, int32_t width) {
  const Tensor ids = rig.ids({count}, 0, rows);
  const Tensor table = rig.input({rows, width});
  const Tensor columns = rig.ids({rows, 11}, 0, std::min(width, 20));
  Tensors y{rig.output({count, width}), rig.input(table.shape(), f32), rig.output(columns.shape()),
            rig.input(table.shape(), f32)};
  kernels::take_rows(table, ids, y[0]);
  kernels::add_rows(rig.input({count, width}), ids, y[1]);
  kernels::gather(table, columns, y[2]);
  kernels::scatter_add(rig.input(columns.shape()), columns, y[3]);
  return y;
}

Tensors dropout(Rig& rig, int64_t count, int64_t offset) {
  const DropoutMask mask{.probability = 0.3F, .key = 7, .offset = offset};
  const Tensor x = rig.input({count});
  const Tensor step = rig.ids({1}, 5, 6);
  Tensors y{rig.output({count}), rig.output({count}), rig.output({count}, f32), rig.output({count}, f32)};
  kernels::dropout(mask, {}, x, {}, y[0]);
  kernels::dropout(mask, step, x, rig.input({count}), y[1]);
  kernels::sample({.center = 1, .spread = 2}, 9, offset, {}, y[2]);
  kernels::sample({.spread = 3, .normal = false}, 9, offset, step, y[3]);
  return y;
}

/// All four layouts of a and b, each with and without a bias and an addend, and summed into an f32 gradient.
Tensors matmul(Rig& rig, int64_t batch, int64_t m, int64_t k, int64_t n, int64_t padding) {
  const Rig::Options padded{.padding = padding};
  const Shape shape{batch, m, n};
  Tensors y;
  for (const bool flip_a : {false, true}) {
    for (const bool flip_b : {false, true}) {
      const Tensor a = flip_a ? raw::transpose(rig.input({batch, k, m}, padded)) : rig.input({batch, m, k}, padded);
      const Tensor b = flip_b ? raw::transpose(rig.input({batch, n, k}, padded)) : rig.input({batch, k, n}, padded);
      const Tensor shared = raw::expand(raw::slice(b, 0, 0, 1), b.shape());
      const Tensor bias = rig.input({n});
      const Tensor addend = rig.input(shape);
      kernels::matmul(a, b, {}, {}, y.emplace_back(rig.output(shape, padded)));
      kernels::matmul(a, shared, bias, {}, y.emplace_back(rig.output(shape)));
      kernels::matmul(a, b, bias, addend, y.emplace_back(rig.output(shape, padded)));
      const Tensor total = y.emplace_back(rig.input(shape, f32));
      kernels::matmul(a, b, {}, total, total);
    }
  }
  return y;
}

/// The three products of an output head. The GPU splits off an odd vocabulary's edge, and times its algorithms.
Tensors head_products(Rig& rig, int64_t size, int64_t vocabulary) {
  const Rig::Options padded{.padding = round_up(vocabulary, 8) - vocabulary};
  const Tensor x = rig.input({1, size, size});
  const Tensor weight = rig.input({1, vocabulary, size});
  const Tensor grad = rig.input({1, size, vocabulary}, padded);
  Tensors y{rig.output(grad.shape(), padded), rig.output(x.shape()), rig.input(weight.shape(), f32)};
  kernels::matmul(x, raw::transpose(weight), {}, {}, y[0]);
  kernels::matmul(grad, weight, {}, {}, y[1]);
  kernels::matmul(raw::transpose(grad), x, {}, y[2], y[2]);
  return y;
}

/// Three clipped steps of AdamW, and of SGD with and without momentum.
Tensors optimizer(Rig& rig, int64_t count) {
  const UpdatePolicy policy{.schedule = {.warmup_steps = 2}, .max_grad_norm = 1, .beta1 = 0.9, .beta2 = 0.95};
  const Tensor state = rig.holding(tensor_of({.peak_lr = 0.5F}), i32);
  const Tensor squares = rig.output({1}, f32);
  const auto zeros = [&] { return rig.holding(Tensor::zeros({count}), f32); };
  const auto compute = [&] { return rig.output({count}, {.dtype = DType::bf16}); };
  Tensors y{rig.input({count}, f32), zeros(), zeros(), compute(), rig.input({count}, f32), zeros(), compute(), zeros()};
  for (int step = 0; step < 3; ++step) {
    const Tensor grad = rig.input({count}, f32);
    kernels::sum_squares(grad, squares, false);
    kernels::plan_update(policy, squares, state);
    kernels::adamw({.first_rate = 0.1F, .second_rate = 0.05F, .eps = 1e-8F, .weight_decay = 0.1F}, state, grad, y[0],
                   y[1], y[2], y[3]);
    kernels::sgd({.momentum = 0.9F, .weight_decay = 0.01F}, state, grad, y[4], y[5], y[6]);
    kernels::sgd({}, state, grad, y[7], {}, {});
  }
  return y;
}

Tensors compact_optimizer(Rig& rig, int64_t count) {
  const Tensor state = rig.holding(tensor_of({.updates = 3, .lr = 0.5F}), i32);
  const auto positive = [&] {
    return rig.input({count}, {DType::bf16, 0, {.center = 2, .spread = 1, .normal = false}});
  };
  Tensors y{rig.input({count}, f32), positive(), positive(), rig.output({count}, {.dtype = DType::bf16})};
  kernels::adamw({.first_rate = 0.1F, .second_rate = 0.05F}, state, rig.input({count}, f32), y[0], y[1], y[2], y[3]);
  return y;
}

}  // namespace

std::vector<KernelCase> kernel_cases() {
  const auto with = [](auto function, auto... sizes) { return [=](Rig& rig) { return function(rig, sizes...); }; };
  return {
      {"elementwise_odd", with(elementwise, Shape{3, 5, 7}, 0)},
      {"elementwise_padded", with(elementwise, Shape{2, 9, 1032}, 8)},
      {"elementwise_large", with(elementwise, Shape{3, 67, 256}, 0)},
      {"swiglu_7", with(swiglu, 5, 7)},
      {"swiglu_1376", with(swiglu, 67, 1376)},
      {"rms_norm_7", with(norm, 5, 7, false)},
      {"rms_norm_384", with(norm, 301, 384, false)},
      {"rms_norm_2048", with(norm, 37, 2048, false)},
      {"rms_norm_5000", with(norm, 9, 5000, false)},
      {"rms_norm_many_rows", with(norm, 4099, 32, false)},
      {"layer_norm_7", with(norm, 5, 7, true)},
      {"layer_norm_384", with(norm, 301, 384, true)},
      {"layer_norm_2048", with(norm, 541, 2048, true)},
      {"layer_norm_5000", with(norm, 9, 5000, true)},
      {"layer_norm_widest", with(norm, 3, NormSpec::max_width, true)},
      {"rope_6", with(rope, 5, 6, false)},
      {"rope_64", with(rope, 67, 64, false)},
      {"rope_100", with(rope, 9, 100, false)},
      {"rope_norm_6", with(rope, 5, 6, true)},
      {"rope_norm_80", with(rope, 9, 80, true)},
      {"rope_norm_128", with(rope, 541, 128, true)},
      {"rope_norm_widest", with(rope, 3, RopeSpec::max_head_dim, true)},
      {"softmax_7", with(softmax, 5, 7)},
      {"softmax_256", with(softmax, 131, 256)},
      {"softmax_5001", with(softmax, 9, 5001)},
      {"cross_entropy_257", with(cross_entropy, 131, 257, 0)},
      {"cross_entropy_50257", with(cross_entropy, 3, 50257, 0)},
      {"cross_entropy_50257_padded", with(cross_entropy, 3, 50257, 47)},
      {"cross_entropy_128256", with(cross_entropy, 3, 128256, 0)},
      {"head_loss_of_about_10", with(head_loss, 2.F)},
      {"head_loss_of_up_to_60", with(head_loss, 8.F)},
      {"head_loss_of_hundreds", with(head_loss, 64.F)},
      {"head_loss_of_thousands", with(head_loss, 4096.F)},
      {"attention_64_grouped", with(attention, 131, 4, 2, 64, true), true},
      {"attention_128_grouped", with(attention, 257, 2, 1, 128, true), true},
      // Hopper's own backward takes those with a key head for each head, or with enough blocks to fill the GPU.
      {"attention_64_one_tile", with(attention, 9, 1, 1, 64, true), true},
      {"attention_64_five_tiles", with(attention, 613, 3, 3, 64, true), true},
      {"attention_128_four_tiles", with(attention, 421, 2, 2, 128, true), true},
      {"attention_64_grouped_wide", with(attention, 259, 69, 23, 64, true), true},
      {"attention_128_grouped_wide", with(attention, 130, 90, 45, 128, true), true},
      {"attention_32_unmasked", with(attention, 37, 3, 3, 32, false), true},
      {"sum_odd", with(sum, Shape{3, 5, 7})},
      {"sum_columns", with(sum, Shape{1, 4099, 384})},
      {"sum_odd_columns", with(sum, Shape{2, 3001, 13})},
      {"sum_rows", with(sum, Shape{301, 129, 1})},
      {"sum_all", with(sum, Shape{1, 1000003, 1})},
      {"index_odd", with(index, 9, 5, 7)},
      {"index_repeated", with(index, 517, 13, 384)},
      {"index_sparse", with(index, 301, 1009, 64)},
      {"dropout_odd", with(dropout, 1003, 5)},
      {"dropout_large", with(dropout, 40000, int64_t{1} << 36U)},
      {"matmul_odd", with(matmul, 3, 5, 7, 3, 1)},
      {"matmul_row", with(matmul, 1, 1, 37, 29, 0)},
      {"matmul_column", with(matmul, 2, 29, 37, 1, 0)},
      {"matmul_outer", with(matmul, 1, 9, 1, 11, 0)},
      {"matmul_aligned", with(matmul, 1, 136, 520, 96, 8)},
      {"matmul_ragged", with(head_products, 1024, 1027)},
      {"optimizer_7", with(optimizer, 7)},
      {"compact_optimizer", with(compact_optimizer, 40003)},
      {"optimizer_large", with(optimizer, 40003)},
  };
}

}  // namespace quern::testing
