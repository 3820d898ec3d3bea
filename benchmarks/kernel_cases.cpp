#include <algorithm>
#include <array>
#include <cmath>

#include <quern/autograd/experts/grouping.h>
#include <quern/autograd/products/precision.h>
#include <quern/core/kernels/attention.h>
#include <quern/core/kernels/norm.h>
#include <quern/core/kernels/optimizer.h>
#include <quern/core/kernels/products.h>
#include <quern/core/kernels/random.h>
#include <quern/core/kernels/rope.h>
#include <quern/core/kernels/routed_rows.h>
#include <quern/core/kernels/softmax.h>
#include <quern/core/raw.h>

#include "kernel_cases.h"

namespace quern::benchmarks {
namespace {

enum class Family : uint8_t { llama, qwen3, gpt2 };

struct Workload {
  const char* name;
  Device device;
  Family family;
  int64_t batch, seq, width, hidden, heads, key_heads, head_dim, vocab;
  int64_t experts = 0;
  int64_t choices = 1;

  int64_t tokens() const { return batch * seq; }
  Shape packed_heads() const { return {batch, seq, heads + 2 * key_heads, head_dim}; }
  Unit unit() const { return family == Family::gpt2 ? Unit::gelu_tanh : Unit::swiglu; }
};

constexpr std::array workloads{
    Workload{"llama-1b", Device::cuda, Family::llama, 16, 2048, 2048, 8192, 32, 8, 64, 128256},
    Workload{"qwen3-0.6b", Device::cuda, Family::qwen3, 8, 4096, 1024, 3072, 16, 8, 128, 151936},
    Workload{"gpt2-124m", Device::cuda, Family::gpt2, 64, 1024, 768, 3072, 12, 12, 64, 50257},
    Workload{"moe-2.7b", Device::cuda, Family::qwen3, 8, 4096, 2048, 1024, 16, 4, 128, 50304, 64, 8},
    Workload{"baby-gpt", Device::cuda, Family::gpt2, 64, 256, 384, 1536, 6, 6, 64, 256},
    Workload{"tiny-gpt", Device::cpu, Family::gpt2, 12, 64, 128, 512, 4, 4, 32, 256},
    Workload{"tiny-moe", Device::cpu, Family::qwen3, 12, 64, 128, 128, 4, 2, 32, 256, 8, 2},
};

bool on_gpu() { return default_device() == Device::cuda; }
Tensor empty(const Shape& shape) { return Tensor::empty(shape, plain_dtype()); }

/// Zeros would draw less power, and so run at a higher clock.
Tensor noise(const Shape& shape, DType dtype = plain_dtype(), Distribution distribution = {.spread = 1}) {
  static uint64_t key = 0;
  const Tensor x = Tensor::empty(shape);
  kernels::sample(distribution, ++key, 0, {}, x);
  return raw::cast(x, dtype);
}

Factor room(DType dtype, const Shape& shape, Ways ways = {true, true}) {
  if (!is_fp8(dtype)) return {.rows = empty(shape)};
  const auto copy = [&](bool wanted, int64_t rows, int64_t columns) {
    const Shape padded = shape.with(-2, round_up(rows, fp8_alignment)).with(-1, round_up(columns, fp8_alignment));
    return wanted ? Tensor::empty(padded, dtype) : Tensor();
  };
  return {copy(ways.rows, shape[-2], shape[-1]), copy(ways.columns, shape[-1], shape[-2]),
          Tensor::from({1.F / 16, 16, 0, 0}, {1, 4})};
}

Factor operand(DType dtype, const Shape& shape, float spread = 1) {
  const Tensor x = noise(shape, plain_dtype(), {.spread = spread});
  if (!is_fp8(dtype)) return {.rows = x};
  const Factor y = room(dtype, shape);
  kernels::quantize(x, {}, 1, y);
  return y;
}

DType gradient_dtype(DType dtype) { return is_fp8(dtype) ? DType::e5m2 : dtype; }

Work norm(const Workload& w, bool backward) {
  const NormSpec spec{.center = w.family == Family::gpt2};
  const Tensor x = noise({w.tokens(), w.width});
  const Tensor weight = noise({w.width});
  const Tensor y = empty(x.shape());
  if (!backward) return {[=] { kernels::norm(spec, x, weight, spec.center ? weight : Tensor(), y); }, {x, y}};
  const Tensor dy = noise(x.shape());
  const Tensor addend = noise(x.shape());
  const Tensor sums = Tensor::empty({spec.center ? 2 : 1, w.width});
  return {[=] { kernels::norm_backward(spec, x, weight, dy, addend, y, sums); }, {x, dy, addend, y}};
}

Work norm_to_fp8(const Workload& w) {
  const NormSpec spec{.center = w.family == Family::gpt2};
  const Tensor x = noise({w.tokens(), w.width});
  const Tensor weight = noise({w.width});
  const Tensor y = empty(x.shape());
  const Factor copies = room(DType::e4m3, x.shape());
  return {[=] { kernels::norm_to_fp8(spec, x, weight, spec.center ? weight : Tensor(), y, copies); },
          {x, y, copies.rows, copies.columns}};
}

Work rope(const Workload& w, bool backward) {
  const RopeSpec spec{w.heads, w.key_heads};
  const Tensor x = noise(w.packed_heads());
  const Tensor table = noise({w.seq, w.head_dim}, DType::f32);
  const Tensor weight = w.family == Family::qwen3 ? noise({w.head_dim}) : Tensor();
  const Tensor y = empty(x.shape());
  if (!backward) return {[=] { kernels::rope(spec, x, table, weight, weight, y); }, {x, y}};
  const Tensor kept = weight ? x : Tensor();
  const Tensor dy = noise(x.shape());
  const Tensor sums = weight ? Tensor::empty({2, w.head_dim}) : Tensor();
  return {[=] { kernels::rope_backward(spec, kept, table, weight, weight, dy, y, sums); }, {kept, dy, y}};
}

Work attention(const Workload& w, bool backward) {
  const auto unpack = [&](const Tensor& x) {
    const int64_t values = w.heads + w.key_heads;
    return Tensors{raw::slice(x, 2, 0, w.heads), raw::slice(x, 2, w.heads, values),
                   raw::slice(x, 2, values, x.size(2))};
  };
  const AttentionSpec spec{.scale = 1 / std::sqrt(static_cast<float>(w.head_dim))};
  const Tensors x = unpack(noise(w.packed_heads()));
  const Tensor y = empty(x[0].shape());
  const Tensor stats = Tensor::empty({w.batch, w.heads, w.seq});
  const auto forward = [=] { kernels::attention(spec, {}, {}, x[0], x[1], x[2], y, stats); };
  // Of one product over the causal half of the scores. Backward has five, since it must find the scores again.
  const auto operations = static_cast<double>(y.numel() * w.seq);
  if (!backward) return {forward, {x[0], x[1], x[2], y}, 2 * operations, y.dtype()};
  forward();
  const Tensor dy = noise(y.shape());
  const Tensors dx = unpack(empty(w.packed_heads()));
  return {[=] { kernels::attention_backward(spec, {}, {}, x[0], x[1], x[2], y, stats, dy, dx[0], dx[1], dx[2]); },
          {x[0], x[1], x[2], y, dy, dx[0], dx[1], dx[2]},
          5 * operations,
          y.dtype()};
}

/// One chunk of logits. In FP8, the losses and then their gradient take a kernel each.
Work loss(const Workload& w, DType dtype) {
  const int64_t rows = std::min(w.tokens(), round_up((int64_t{1} << 30) / w.vocab, 256));
  const Tensor padded = empty({rows, round_up(w.vocab, 64)});
  const Tensor logits = raw::slice(padded, 1, 0, w.vocab);
  const Factor x = operand(dtype, {rows, w.width});
  const Factor weight = operand(dtype, {w.vocab, w.width}, 0.02F);
  const float middle = static_cast<float>(w.vocab - 1) / 2;
  const Tensor targets = noise({rows}, DType::i32, {.center = middle, .spread = middle, .normal = false});
  const Tensor losses = Tensor::empty({rows});
  const auto operations = static_cast<double>(2 * logits.numel() * w.width);
  if (!is_fp8(dtype)) {
    const Tensor scales = Tensor::empty({rows});
    return {[=] { kernels::head_loss(x.rows, weight.rows, targets, losses, logits, scales); },
            {x.rows, weight.rows, logits},
            operations,
            dtype};
  }
  const Factor y = room(DType::e5m2, logits.shape());
  const auto launch = [=] {
    multiply(x, weight, raw::slice(padded, 1, 0, weight.rows.size(0)));
    kernels::cross_entropy(logits, targets, losses, false);
    kernels::quantize_loss_gradient(logits, targets, losses, y);
  };
  return {launch, {x.rows, weight.rows, y.rows, y.columns}, operations, dtype};
}

Work adamw(DType moments) {
  const Shape shape{int64_t{1} << (on_gpu() ? 27 : 22)};
  const UpdateState plan{.lr = 1e-5F};
  const Tensor state =
      Tensor::from_bytes(std::as_bytes(std::span(&plan, 1)), {sizeof(plan) / sizeof(int32_t)}, DType::i32);
  const Tensor grad = noise(shape, DType::f32);
  const Tensor weights = noise(shape, DType::f32);
  const Tensor m = noise(shape, moments);
  const Tensor v = Tensor::full(shape, 1, moments);
  const Tensor compute = on_gpu() ? empty(shape) : Tensor();
  return {[=] { kernels::adamw({0.1F, 0.05F, 1e-8F, 0.1F}, state, grad, weights, m, v, compute); },
          {grad, weights, weights, m, m, v, v, compute}};
}

/// The feed-forward layer. Its experts, if it has any, are chosen at random.
class Layer {
 public:
  Layer(const Workload& w, DType dtype)
      : w_(w), dtype_(dtype), rows_(w.tokens()), parts_(parts_of(w.unit()) * w.hidden) {
    if (w.experts == 0) return;
    const Tensor chosen = Tensor::empty({w.tokens(), w.choices}, DType::i32);
    kernels::top_k(noise({w.tokens(), w.experts}, DType::f32), chosen);
    groups_ = Grouping::sort("benchmark", chosen, w.experts, {.room = pairs(), .alignment = group_alignment(w.device)});
    rows_ = groups_.sources.numel();
    row_weights_ = noise({rows_}, DType::f32);
  }

  Work spread_rows() const {
    const Tensor x = noise({w_.tokens(), w_.width});
    const Tensor rows = empty({rows_, w_.width});
    return {[=, *this] { kernels::spread_rows(x, groups_.places, rows); }, {x, raw::slice(rows, 0, 0, pairs())}};
  }

  Work collect_rows() const {
    const Tensor rows = noise({rows_, w_.width});
    const Tensor addend = noise({w_.tokens(), w_.width});
    const Tensor x = empty(addend.shape());
    return {[=, *this] { kernels::collect_rows(rows, groups_.places, addend, x); },
            {raw::slice(rows, 0, 0, pairs()), addend, x}};
  }

  Work quantize() const {
    const Tensor x = noise({w_.tokens(), w_.width});
    const Factor y = room(dtype_, {rows_, w_.width});
    return {[=, *this] { kernels::quantize(x, groups_.sources, w_.choices, y); }, {x, y.rows, y.columns}};
  }

  Work activate() const {
    const Factors<Tensor> in = factors(operand(dtype_, {rows_, w_.width}), weights(parts_, w_.width));
    const Tensor bias = w_.family == Family::gpt2 ? noise({parts_}) : Tensor();
    const Tensor hidden = empty({rows_, parts_});
    const Factor y = room(dtype_, {rows_, w_.hidden}, {.rows = true});
    return work([=, *this] { kernels::activate(w_.unit(), in, bias, row_weights_, hidden, y); },
                {in.a, in.b, hidden, y.rows}, parts_);
  }

  Work activate_backward() const {
    const Factors<Tensor> in = factors(gradient(w_.width), transposed(weights(w_.width, w_.hidden)));
    const Tensor hidden = noise({rows_, parts_});
    const Factor dhidden = room(gradient_dtype(dtype_), hidden.shape());
    const Factor y = room(dtype_, {rows_, w_.hidden}, {.columns = true});
    const Tensor dbias = w_.family == Family::gpt2 ? Tensor::empty({parts_}) : Tensor();
    const Tensor dweights = row_weights_ ? Tensor::empty({rows_}) : Tensor();
    return work(
        [=, *this] { kernels::activate_backward(w_.unit(), in, row_weights_, hidden, dhidden, y, dbias, dweights); },
        {in.a, in.b, hidden, dhidden.rows, dhidden.columns, y.rows, y.columns}, w_.hidden);
  }

  Work down() const { return project(operand(dtype_, {rows_, w_.hidden}), weights(w_.width, w_.hidden)); }
  Work input_gradient() const { return project(gradient(parts_), transposed(weights(parts_, w_.width))); }

  Work weight_gradient() const {
    const Factors<Tensor> in = factors(transposed(gradient(parts_)), transposed(operand(dtype_, {rows_, w_.width})));
    const Tensor y = Tensor::zeros(stack_of(parts_, w_.width));
    return work([=] { in.starts ? kernels::product_by_group(in, true, y) : kernels::product(in, {}, y, y); },
                {in.a, in.b, y, y}, parts_);
  }

 private:
  int64_t pairs() const { return w_.tokens() * w_.choices; }
  Shape stack_of(int64_t out, int64_t in) const { return w_.experts > 0 ? Shape{w_.experts, out, in} : Shape{out, in}; }
  Factor weights(int64_t out, int64_t in) const {
    const bool stored_transposed = w_.family == Family::gpt2;
    return stored_transposed ? transposed(operand(dtype_, {in, out}, 0.02F))
                             : operand(dtype_, stack_of(out, in), 0.02F);
  }
  Factor gradient(int64_t columns) const { return operand(gradient_dtype(dtype_), {rows_, columns}); }
  Factors<Tensor> factors(const Factor& a, const Factor& b) const {
    return {a.rows, b.rows, a.scale, b.scale, groups_.starts};
  }

  /// Of a product whose three sizes are the rows, the model's width and `third`.
  Work work(std::function<void()> launch, Tensors moved, int64_t third) const {
    return {std::move(launch), std::move(moved), static_cast<double>(2 * pairs() * w_.width * third), dtype_};
  }

  Work project(const Factor& a, const Factor& b) const {
    const Tensor y = empty({rows_, w_.width});
    return work([y, in = factors(a, b)] { kernels::product(in, {}, {}, y); }, {a.rows, b.rows, y}, a.rows.size(1));
  }

  Workload w_;
  DType dtype_;
  int64_t rows_;
  int64_t parts_;  ///< the width of the unit's input
  Grouping groups_;
  Tensor row_weights_;
};

void add_cases(const Workload& w, std::vector<Case>& cases) {
  const auto add = [&](std::string_view kernel, DType dtype, std::function<Work()> prepare) {
    cases.push_back({fmt::format("{:11} {:24} {}", w.name, kernel, dtype), std::move(prepare)});
  };
  const auto add_both = [&](const std::string& kernel, Work (*prepare)(const Workload&, bool)) {
    add(kernel, plain_dtype(), [=] { return prepare(w, false); });
    add(kernel + "_backward", plain_dtype(), [=] { return prepare(w, true); });
  };
  const auto add_of_layer = [&](std::string_view kernel, DType dtype, Work (Layer::*prepare)() const) {
    add(kernel, dtype, [=] { return (Layer(w, dtype).*prepare)(); });
  };
  add_both("norm", norm);
  if (w.family != Family::gpt2) add_both("rope", rope);
  add_both("attention", attention);
  if (w.experts > 0) {
    add_of_layer("spread_rows", plain_dtype(), &Layer::spread_rows);
    add_of_layer("collect_rows", plain_dtype(), &Layer::collect_rows);
  }
  for (const DType dtype : product_dtypes()) {
    add("head_loss", dtype, [=] { return loss(w, dtype); });
    if (is_fp8(dtype)) add("norm", dtype, [=] { return norm_to_fp8(w); });
    if (is_fp8(dtype)) add_of_layer("quantize", dtype, &Layer::quantize);
    add_of_layer("activate", dtype, &Layer::activate);
    add_of_layer("activate_backward", dtype, &Layer::activate_backward);
    add_of_layer("product down", dtype, &Layer::down);
    // Without experts it is the library's, like the one before.
    if (w.experts > 0) add_of_layer("product input_gradient", dtype, &Layer::input_gradient);
    add_of_layer("product weight_gradient", dtype, &Layer::weight_gradient);
  }
}

}  // namespace

DType plain_dtype() { return on_gpu() ? DType::bf16 : DType::f32; }

std::vector<DType> product_dtypes() {
  if (!has_fp8(default_device())) return {plain_dtype()};
  return {plain_dtype(), DType::e4m3};
}

Work large_copy() {
  const Tensor from = noise({int64_t{1} << (on_gpu() ? 28 : 23)}, DType::f32);
  const Tensor to = raw::empty_like(from);
  return {[=] { raw::copy(from, to); }, {from, to}};
}

Work large_product(DType dtype) {
  const int64_t size = on_gpu() ? 8192 : 768;
  const Factor a = operand(dtype, {size, size});
  const Factor b = operand(dtype, {size, size});
  const Tensor y = empty({size, size});
  return {[=] { multiply(a, b, y); }, {}, static_cast<double>(2 * size * size * size), dtype};
}

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (const DType moments : {DType::f32, DType::bf16})
    cases.push_back({fmt::format("{:11} {:24} {}", "any", "adamw", moments), [=] { return adamw(moments); }});
  for (const Workload& workload : workloads) {
    if (workload.device == default_device()) add_cases(workload, cases);
  }
  return cases;
}

}  // namespace quern::benchmarks
