#include <algorithm>
#include <map>

#include <quern/autograd/random.h>
#include <quern/core/kernels/random.h>
#include <quern/core/raw.h>
#include <quern/core/storage.h>
#include <quern/nn/flat_parameters.h>

namespace quern::nn {
namespace {

/// In elements: 128 bytes of bf16, at which the GEMM libraries are fastest.
constexpr int64_t alignment = 64;

Tensor unbound(const Shape& shape, DType dtype, Device device, std::string complaint) {
  return {std::make_shared<Storage>(device, std::move(complaint)), dtype, shape, row_major_strides(shape), 0};
}

/// The part of `flat`, which starts at element `origin`, that lies in [begin, end).
Tensor overlap(const Tensor& flat, int64_t origin, int64_t begin, int64_t end) {
  const auto inside = [&](int64_t at) { return std::clamp<int64_t>(at - origin, 0, flat.numel()); };
  return flat ? raw::slice(flat, 0, inside(begin), inside(end)) : Tensor();
}

}  // namespace

FlatParameters::FlatParameters(Parameters parameters, const Placement& placement, const Split& split,
                               const std::shared_ptr<Store>& store)
    : parameters_(std::move(parameters)) {
  require(is_floating(placement.dtype), "parameters cannot be {}", placement.dtype);
  std::ranges::stable_partition(parameters_, [](const Parameter& p) { return p.shape().rank() > 1; });
  for (const Parameter& parameter : parameters_) {
    require(!parameter.state().value, "parameter {} already has memory: a model is initialized or sharded once",
            parameter.name());
    offsets_.push_back(size_);
    size_ = round_up(size_ + parameter.shape().numel(), alignment);
  }
  size_ = split.absent ? 0 : round_up(size_, alignment * split.count);
  own_begin_ = size_ / split.count * split.index;
  own_end_ = own_begin_ + size_ / split.count;

  const auto allocate = [&](DType dtype, bool keeps_whole, Tensor& whole) {
    if (!keeps_whole) return Tensor::zeros({own_end_ - own_begin_}, dtype, placement.device);
    whole = Tensor::zeros({size_}, dtype, placement.device);
    return own_part(whole);
  };
  value_shard_ = allocate(placement.dtype, split.keeps_values, kept_values_);
  if (trainable()) gradient_shard_ = allocate(DType::f32, split.keeps_gradients, kept_gradients_);
  const Tensor master =
      placement.dtype == DType::f32 ? value_shard_ : Tensor::empty(value_shard_.shape(), DType::f32, placement.device);

  for (size_t i = 0; i < parameters_.size(); ++i) {
    parameters_[i].state().store = store;
    place(i, placement, master, split);
  }
}

void FlatParameters::place(size_t index, const Placement& placement, const Tensor& master, const Split& split) const {
  Parameter::State& state = parameters_[index].state();
  const char* why_unreadable = size_ > 0 ? "is not gathered: it can be read only inside a call of its unit"
                                         : "is on other ranks: a spread expert stays on its own, and a link of a "
                                           "pipeline must name every module that it uses";
  state.value = unbound(state.shape, placement.dtype, placement.device,
                        fmt::format("parameter {} {}", state.name, why_unreadable));
  if (placement.dtype != DType::f32 || !split.keeps_values) {
    state.value.storage()->forbid_writes(
        fmt::format("a write to parameter {} would reach only a passing copy; use `assign`", state.name));
  }
  if (parameters_[index].trainable()) {
    state.gradient = unbound(state.shape, DType::f32, placement.device,
                             fmt::format("parameter {} can get a gradient only inside a call of its unit", state.name));
    state.value = state.value.with_origin(
        {.slot = GradientSlot::of_leaf(state.gradient, state.name, parameters_[index].store().contributions)});
  }

  const int64_t begin = offsets_[index];
  const int64_t end = begin + state.shape.numel();
  Shard& shard = state.shard = {
      .begin = std::clamp(own_begin_, begin, end) - begin,
      .master = overlap(master, own_begin_, begin, end),
      .compute = placement.dtype == DType::f32 ? Tensor() : overlap(value_shard_, own_begin_, begin, end),
      .gradient = overlap(gradient_shard_, own_begin_, begin, end),
      .counted = split.counted,
  };

  kernels::sample(state.init.distribution, derive_key(placement.seed, key_of(state.name)), shard.begin, {},
                  shard.master);
  if (const int64_t row = state.init.zero_row; row >= 0) {
    const int64_t width = state.shape.without(0).numel();
    raw::fill(overlap(shard.master, shard.begin, row * width, (row + 1) * width), 0);
  }
  if (shard.compute) raw::copy(shard.master, shard.compute);
}

Tensor FlatParameters::own_part(const Tensor& whole) const { return raw::slice(whole, 0, own_begin_, own_end_); }

void FlatParameters::bind(Tensor Parameter::State::* view, const Tensor& whole) const {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor& target = parameters_[i].state().*view;
    if (whole) {
      target.storage()->bind(raw::slice(whole, 0, offsets_[i], offsets_[i] + target.numel()));
    } else {
      target.storage()->unbind();
    }
  }
}

void FlatParameters::bind_values(const Tensor& whole) const { bind(&Parameter::State::value, whole); }

void FlatParameters::bind_gradients(const Tensor& whole) const { bind(&Parameter::State::gradient, whole); }

bool FlatParameters::any_gradient_written() const {
  return std::ranges::any_of(parameters_, [](const Parameter& p) { return p.slot().is_written(); });
}

void FlatParameters::set_gradients_written(bool written) const {
  for (const Parameter& parameter : parameters_) parameter.slot().set_written(written);
}

void FlatParameters::complete_gradients() const {
  for (const Parameter& parameter : parameters_) {
    if (!parameter.slot().is_written()) raw::fill(parameter.state().gradient, 0);
  }
  set_gradients_written(true);
}

int64_t FlatParameters::version() const {
  int64_t sum = 0;
  for (const Parameter& parameter : parameters_) sum += parameter.state().value.storage()->version();
  return sum;
}

void place_whole(const Parameters& parameters, const Placement& placement, const std::shared_ptr<Store>& store,
                 bool counted) {
  std::map<std::pair<bool, bool>, Parameters> kinds;
  for (const Parameter& parameter : parameters)
    kinds[{parameter.trainable(), parameter.is_state()}].push_back(parameter);
  for (const auto& [kind, group] : kinds) {
    const DType dtype = group.front().is_state() ? DType::f32 : placement.dtype;
    const FlatParameters flat(group, {placement.device, dtype, placement.seed}, {.counted = counted}, store);
    flat.bind_values(flat.kept_values());
    if (flat.trainable()) flat.bind_gradients(flat.kept_gradients());
  }
}

}  // namespace quern::nn
