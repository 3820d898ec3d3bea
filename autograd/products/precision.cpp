#include <quern/autograd/ops/gemm.h>
#include <quern/autograd/pass.h>
#include <quern/autograd/products/precision.h>
#include <quern/core/kernels/products.h>
#include <quern/core/raw.h>
#include <quern/core/storage.h>

namespace quern {
namespace {

/// As the kernel `quantize` needs.
Tensor aligned(const Tensor& x) {
  const bool fits = x.strides()[-1] == 1 && (x.offset() | x.strides()[0] | x.strides()[-2]) % 8 == 0;
  return fits ? x : raw::clone(x);
}

bool serves(const Fp8Offer& offer, const Tensor& x, Ways ways) {
  return offer.x.storage() == x.storage() && offer.version == x.storage()->version() && offer.x.shape() == x.shape() &&
         x.is_contiguous() && (offer.copies.columns || !ways.columns);
}

}  // namespace

Precision::Precision(const Tensor& weight) {
  const Pass& pass = current_pass();
  const Fp8Weights* all = pass.economy.fp8;
  if (all == nullptr || !pass.training) return;
  const auto entry = all->by_storage.find(weight.storage().get());
  // A part of a weight has neither its scales nor, perhaps, its alignment.
  if (entry == all->by_storage.end() || weight.shape() != entry->second->shape || !weight.is_contiguous()) return;
  weight_ = entry->second;
  fp8_ = !all->calibrating;
}

Factor Precision::room(Role role, const Shape& shape, Ways ways, const std::function<Tensor()>& plain) const {
  if (!ways.rows && !ways.columns) return {};
  const auto index = static_cast<int64_t>(role);
  const Tensor scale = weight_ ? raw::slice(weight_->scales, 0, index, index + 1) : Tensor();
  if (!fp8_) return {.rows = plain(), .scale = scale};
  const auto copy = [&](bool wanted, int64_t rows, int64_t columns) {
    const Shape padded = shape.with(-2, round_up(rows, fp8_alignment)).with(-1, round_up(columns, fp8_alignment));
    return wanted ? Tensor::empty(padded, role == Role::gradient ? DType::e5m2 : DType::e4m3, scale.device())
                  : Tensor();
  };
  return {copy(ways.rows, shape[-2], shape[-1]), copy(ways.columns, shape[-1], shape[-2]), scale};
}

Factor Precision::prepare(Role role, const Tensor& x, Ways ways) const {
  if (weight_ && x.strides()[-1] != 1 && x.strides()[-2] == 1) {
    return transposed(prepare(role, raw::transpose(x), {ways.columns, ways.rows}));
  }
  if (const Fp8Weights* all = current_pass().economy.fp8;
      fp8_ && role == Role::input && all && all->offer.weight == weight()) {
    if (const auto offer = std::exchange(all->offer, {}); serves(offer, x, ways)) return offer.copies;
  }
  const Factor y = room(role, x.shape(), ways, [&] { return x; });
  if (y.scale) kernels::quantize(aligned(x), {}, 1, fp8_ ? y : Factor{.scale = y.scale});
  return y;
}

void Precision::offer(const Tensor& x, const Factor& copies) const {
  current_pass().economy.fp8->offer = {weight(), x, x.storage()->version(), copies};
}

Factor transposed(const Factor& x) {
  if (x.rows && !is_fp8(x.rows.dtype())) return {.rows = raw::transpose(x.rows), .scale = x.scale};
  return {x.columns, x.rows, x.scale};
}

void multiply(const Factor& a, const Factor& b, const Tensor& y, const Tensor& addend, const Tensor& bias,
              const Tensor& starts) {
  if (starts || is_fp8(a.rows.dtype())) {
    kernels::product({a.rows, b.rows, a.scale, b.scale, starts}, bias, addend, y);
  } else {
    gemm(a.rows, raw::transpose(b.rows), y, addend, bias);
  }
}

}  // namespace quern
