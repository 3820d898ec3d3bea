#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <optional>
#include <set>

#include <fmt/ranges.h>

#include <quern/autograd/ops.h>
#include <quern/autograd/pass.h>
#include <quern/core/graph.h>
#include <quern/core/kernels/optimizer.h>
#include <quern/core/kernels/reduce.h>
#include <quern/core/raw.h>
#include <quern/nn/optimizer.h>

namespace quern::nn {
namespace {

constexpr int64_t state_words = sizeof(UpdateState) / sizeof(int32_t);

Tensor word_at(const Tensor& state, size_t byte) {
  const auto word = static_cast<int64_t>(byte / sizeof(int32_t));
  return raw::slice(state, 0, word, word + 1);
}

UpdateState download(const Tensor& state) {
  UpdateState host;
  std::memcpy(&host, state.bytes().data(), sizeof host);
  return host;
}

std::optional<Shard> merge(const Shard& a, const Shard& b) {
  const auto join = [&](Tensor Shard::* member) { return raw::join(Tensors{a.*member, b.*member}); };
  Shard both{0, join(&Shard::master), join(&Shard::compute), join(&Shard::gradient), a.counted};
  if (both.master && both.gradient && (both.compute || !a.compute) && a.counted == b.counted) return both;
  return std::nullopt;
}

void require_fraction(const char* name, double value) {
  require(value >= 0 && value < 1, "optimizer: {} is {}, which is not in [0, 1)", name, value);
}

void require_amount(const char* name, double value) {
  require(value >= 0 && std::isfinite(static_cast<float>(value)),
          "optimizer: {} is {}, and must be finite and at least 0", name, value);
}

void require_no_pass(const char* call) {
  require(!current_pass().tape && !Graph::replaying(), "optimizer: {} cannot be called from a module or a hook", call);
}

}  // namespace

UpdateReport UpdateReport::read(const Tensor& state) {
  const UpdateState host = download(state);
  return {host.steps, host.lr, host.grad_norm, host.skips_in_a_row};
}

Optimizer::Optimizer(const Parameters& parameters, const Common& common) : common_(common) {
  std::ranges::copy_if(parameters, std::back_inserter(parameters_), &Parameter::trainable);
  require(!parameters_.empty(), "optimizer: there is no trainable parameter");
  number_ = ++parameters_.front().store().optimizers;
  check();
  make_runs();
  state_ = Tensor::empty({state_words}, DType::i32, parameters_.front().shard().master.device());
  set_counters({.lr = common.lr});
}

void Optimizer::check() const {
  const Schedule& schedule = common_.schedule;
  std::vector<std::string> details{
      fmt::format("keeps the {} moments [{}]", common_.moment_dtype, fmt::join(common_.moments, ", ")),
      fmt::format("has schedule type {}", static_cast<int>(schedule.type))};
  const auto amounts = std::to_array<std::pair<const char*, double>>({
      {"lr", common_.lr},
      {"weight_decay", common_.weight_decay},
      {"max_grad_norm", common_.max_grad_norm},
      {"beta1", common_.beta1},
      {"beta2", common_.beta2},
      {"eps", common_.eps},
      {"momentum", common_.momentum},
      {"min_lr", schedule.min_lr},
      {"warmup_steps", schedule.warmup_steps},
      {"total_steps", schedule.total_steps},
      {"decay_steps", schedule.decay_steps},
  });
  for (const auto& [name, value] : amounts) details.push_back(fmt::format("has {} {}", name, value));
  for (const Parameter& parameter : parameters_) details.push_back("optimizes " + parameter.name());
  announce("makes an optimizer", details);

  require_fraction("beta1", common_.beta1);
  require_fraction("beta2", common_.beta2);
  require_fraction("momentum", common_.momentum);
  for (const auto& [name, value] : amounts) require_amount(name, value);
  require(schedule.type == Schedule::Type::constant || schedule.total_steps > 0,
          "optimizer: a decaying schedule needs total_steps");
  std::set<std::pair<const Store*, std::string_view>> seen;
  for (const Parameter& parameter : parameters_) {
    require(seen.emplace(&parameter.store(), parameter.name()).second, "optimizer: parameter {} is given twice",
            parameter.name());
    require(parameter.store().is_whole() == parameters_.front().store().is_whole(),
            "optimizer: only one of {} and {} is of a sharded model", parameters_.front().name(), parameter.name());
  }
}

void Optimizer::make_runs() {
  // Matrices before vectors, as flat buffers hold them.
  std::vector<std::pair<size_t, int64_t>> places(parameters_.size());  // each shard's run, and its end there
  for (const bool matrices : {true, false}) {
    const float decay = matrices ? static_cast<float>(common_.weight_decay) : 0;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const Shard& shard = parameters_[i].shard();
      if ((parameters_[i].shape().rank() > 1) != matrices || shard.master.numel() == 0) continue;
      const auto merged =
          !runs_.empty() && runs_.back().weight_decay == decay ? merge(runs_.back().shard, shard) : std::nullopt;
      if (merged) runs_.pop_back();
      runs_.push_back({merged.value_or(shard), decay});
      places[i] = {runs_.size() - 1, runs_.back().shard.master.numel()};
    }
  }

  const Device device = parameters_.front().shard().master.device();
  for (Run& run : runs_) {
    if (!common_.moments.empty()) run.m = Tensor::zeros(run.shard.master.shape(), common_.moment_dtype, device);
    if (common_.moments.size() > 1) run.v = Tensor::zeros(run.shard.master.shape(), common_.moment_dtype, device);
  }
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor& master = parameters_[i].shard().master;
    const auto [run, end] = places[i];
    Tensors& views = moments_.emplace_back(common_.moments.size(), master);
    for (size_t k = 0; k < views.size() && master.numel() > 0; ++k)
      views[k] = raw::slice(k == 0 ? runs_[run].m : runs_[run].v, 0, end - master.numel(), end);
  }
}

void Optimizer::announce(const std::string& call, std::vector<std::string> details) const {
  details.push_back(fmt::format("{} with optimizer {}", call, number_));
  parameters_.front().store().announce(call, details);
}

OptimizerCounters Optimizer::counters() const {
  const UpdateState host = download(state_);
  return {host.steps, host.updates, host.skips_in_a_row, host.peak_lr};
}

void Optimizer::set_counters(const OptimizerCounters& counters) const {
  const UpdateState host{.steps = static_cast<int32_t>(counters.steps),
                         .updates = static_cast<int32_t>(counters.updates),
                         .skips_in_a_row = static_cast<int32_t>(counters.skips_in_a_row)};
  raw::copy(Tensor::from_bytes(std::as_bytes(std::span(&host, 1)), {state_words}, DType::i32, state_.device()), state_);
  set_lr(counters.lr);
}

void Optimizer::set_lr(double lr) const {
  announce(fmt::format("sets lr to {}", lr));
  require_amount("lr", lr);
  raw::fill(word_at(state_, offsetof(UpdateState, peak_lr)), std::bit_cast<int32_t>(static_cast<float>(lr)));
}

Tensor Optimizer::steps() const { return word_at(state_, offsetof(UpdateState, steps)); }

Tensor Optimizer::applied() const { return word_at(state_, offsetof(UpdateState, applied)); }

Tensor Optimizer::sum_of_squares() const {
  Tensor total = Tensor::zeros({}, DType::f32, state_.device());
  for (const Run& run : runs_) {
    if (run.shard.counted) kernels::sum_squares(run.shard.gradient, total, true);
  }
  parameters_.front().store().sum_over_processes(total);
  return total;
}

void Optimizer::step(const Tensor& cancel) {
  require_no_pass("step");
  announce("updates the weights");
  require(!cancel || cancel.numel() == 1, "optimizer: cancel must be one value, not {}", cancel);
  require(!std::ranges::all_of(parameters_, [&](const Parameter& each) { return each.gradient_used_by() == number_; }),
          "optimizer: {} and the rest have had no backward since their last update; a dist::Step makes its own",
          parameters_.front().name());
  for (const Store* finished = nullptr; const Parameter& parameter : parameters_) {
    if (std::exchange(finished, &parameter.store()) != &parameter.store()) parameter.store().finish_gradients();
    require(parameter.gradient_used_by().value_or(number_) == number_,
            "optimizer: another one has used and cleared the gradient of {}; give each parameter to only one",
            parameter.name());
    parameter.settle_gradient();
  }
  const UpdatePolicy policy{common_.schedule, static_cast<float>(common_.max_grad_norm), common_.beta1, common_.beta2};
  const Tensor sum = sum_of_squares();
  kernels::plan_update(policy, cancel ? where(cancel, Tensor::full({}, -1, DType::f32, sum.device()), sum) : sum,
                       state_);
  for (const Run& run : runs_) update(run);
  mark_stepped();
}

void Optimizer::mark_stepped() const {
  for (const Parameter& parameter : parameters_) parameter.mark_stepped(number_);
}

void Optimizer::zero_grad() const {
  require_no_pass("zero_grad");
  announce("discards its gradients");
  for (const Parameter& parameter : parameters_) parameter.clear_gradient();
}

AdamW::AdamW(const Parameters& parameters, const AdamWOptions& options)
    : Optimizer(parameters, {.lr = options.lr,
                             .weight_decay = options.weight_decay,
                             .max_grad_norm = options.max_grad_norm,
                             .schedule = options.schedule,
                             .moments = {"exp_avg", "exp_avg_sq"},
                             .beta1 = options.beta1,
                             .beta2 = options.beta2,
                             .eps = options.eps,
                             .moment_dtype = options.compact ? DType::bf16 : DType::f32}) {
  require(static_cast<float>(options.eps) > 0, "optimizer: eps must be above 0, not {}", options.eps);
}

void AdamW::update(const Run& run) const {
  const AdamWRule rule{static_cast<float>(1 - common().beta1), static_cast<float>(1 - common().beta2),
                       static_cast<float>(common().eps), run.weight_decay};
  kernels::adamw(rule, state(), run.shard.gradient, run.shard.master, run.m, run.v, run.shard.compute);
}

Sgd::Sgd(const Parameters& parameters, const SgdOptions& options)
    : Optimizer(parameters, {.lr = options.lr,
                             .weight_decay = options.weight_decay,
                             .max_grad_norm = options.max_grad_norm,
                             .schedule = options.schedule,
                             .moments = std::vector<std::string>(options.momentum > 0 ? 1 : 0, "momentum_buffer"),
                             .momentum = options.momentum}) {}

void Sgd::update(const Run& run) const {
  const SgdRule rule{static_cast<float>(common().momentum), run.weight_decay};
  kernels::sgd(rule, state(), run.shard.gradient, run.shard.master, run.m, run.shard.compute);
}

}  // namespace quern::nn
