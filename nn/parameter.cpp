#include <algorithm>

#include <quern/autograd/tape.h>
#include <quern/core/graph.h>
#include <quern/core/raw.h>
#include <quern/core/storage.h>
#include <quern/nn/parameter.h>

namespace quern::nn {
namespace {

void require_no_replay(const char* action, const Parameter& parameter) {
  require(!Graph::replaying(),
          "a hook cannot {} {} between the pieces of a graph; do that between steps, or run without graphs", action,
          parameter.name());
}

}  // namespace

Parameter::Parameter(std::string name, const Shape& shape, const Init& init)
    : state_(std::make_shared<State>(State{std::move(name), shape, init})) {
  require(std::ranges::all_of(shape, [](int64_t size) { return size > 0; }), "parameter {} cannot have shape {}",
          state_->name, shape);
  require(init.zero_row < (shape.rank() > 0 ? shape[0] : 0), "parameter {} of shape {} has no row {} to zero",
          state_->name, shape, init.zero_row);
}

Parameter::State& Parameter::state() const {
  require(state_ != nullptr, "an absent parameter was used");
  return *state_;
}

Parameter::State& Parameter::placed() const {
  require(static_cast<bool>(state().value),
          "parameter {} has no memory yet: pass its model to nn::initialize or dist::fully_shard first. A module is "
          "part of a model only through `add`",
          name());
  return *state_;
}

void Parameter::freeze() const {
  require(!state().value, "parameter {} already has memory; freeze it before initializing or sharding", name());
  state_->frozen = true;
}

Tensor Parameter::value() const { return state_ ? placed().value : Tensor(); }

const Shard& Parameter::shard() const { return placed().shard; }

Store& Parameter::store() const {
  const auto store = placed().store.lock();
  require(store != nullptr, "the model of parameter {} no longer exists", name());
  return *store;
}

Tensor Parameter::assemble(const Tensor& part) const {
  const Tensor whole = Tensor::zeros({shape().numel()}, DType::f32, part.device());
  if (shard().counted) raw::copy(part, raw::slice(whole, 0, shard().begin, shard().begin + part.numel()));
  store().sum_over_processes(whole);
  return raw::reshape(whole, shape());
}

Tensor Parameter::full() const {
  store().announce(fmt::format("calls full() of {}", name()), {});
  Tensor copy = assemble(shard().master);
  if (!trainable() || !current_pass().differentiates()) return copy;
  return copy.with_origin(
      {.tape = Tape::refusing(
           fmt::format("full() of {}, a copy that has no gradient; compute with the parameter inside its module, where "
                       "add_auxiliary_loss takes a penalty, or detach the copy",
                       name()))});
}

Tensor Parameter::full_gradient() const {
  require(trainable(), "parameter {} is frozen, and has no gradient", name());
  require_no_replay("read the gradient of", *this);
  require(store().is_whole() || !current_pass().tape,
          "the gradient of {} is not reduced in the middle of a pass; read it after backward or the step", name());
  store().announce(fmt::format("calls full_gradient() of {}", name()), {});
  store().finish_gradients();
  if (!gradient_used_by()) settle_gradient();
  return assemble(shard().gradient);
}

void Parameter::assign(const Tensor& whole) const {
  require_no_replay("assign to", *this);
  std::vector<std::string> values;
  // A capture has no values to compare, and repeats what an eager run has done.
  if (whole && !store().is_whole() && !Graph::capturing())
    values.push_back(fmt::format("assigns {} the values with hash {:x}", name(), raw::hash(whole)));
  store().announce(fmt::format("assigns {} to {}", whole, name()), values);
  require(whole.shape() == shape(), "parameter {} has shape {}, and cannot take {}", name(), shape(), whole);
  assign_shard(raw::slice(raw::reshape(whole, {-1}), 0, shard().begin, shard().begin + shard().master.numel()));
}

void Parameter::assign_shard(const Tensor& part) const {
  const Shard& own = shard();
  require(part.shape() == own.master.shape(), "the shard of parameter {} is {}, and cannot take {}", name(), own.master,
          part);
  raw::copy(raw::move_to(part, own.master.device()), own.master);
  if (own.compute) raw::copy(own.master, own.compute);
  mark_assigned();
}

void Parameter::settle_gradient() const {
  if (!slot().is_written()) raw::fill(shard().gradient, 0);
}

void Parameter::clear_gradient() const {
  state().stepped_by.reset();
  if (trainable()) slot().set_written(false);
}

void Parameter::mark_stepped(int64_t optimizer) const {
  placed().value.storage()->mark_written();
  clear_gradient();
  state().stepped_by = optimizer;
  state().stepped_at = *store().contributions;
}

std::optional<int64_t> Parameter::gradient_used_by() const {
  return !slot().is_written() && state().stepped_at == *store().contributions ? state().stepped_by : std::nullopt;
}

void Parameter::mark_assigned() const {
  placed().value.storage()->mark_written();
  ++state().assignments;
  if (const auto owner = state().store.lock(); owner && !is_state()) ++owner->assignments;
}

}  // namespace quern::nn
