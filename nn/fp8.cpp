#include <algorithm>
#include <ranges>
#include <set>

#include <quern/core/raw.h>
#include <quern/nn/fp8.h>

namespace quern::nn {
namespace {

constexpr int64_t scale_floats = sizeof(Fp8Scale) / sizeof(float);

/// The ops look at the alignment. A narrower product, such as an adapter's, gains nothing.
bool is_worth_it(const Parameter& parameter) {
  constexpr int64_t min_size = 32;
  return parameter.shape().rank() == 2 && std::ranges::min(parameter.shape()) >= min_size;
}

}  // namespace

Fp8& Fp8::apply(ModuleBase& model, const std::vector<std::string>& exclude) {
  require(model.parent() == nullptr && model.store() == nullptr,
          "FP8 is applied to a whole model, before it has memory");
  std::set<std::string> excluded;
  for (const std::string& glob : exclude) {
    for (const Parameter& parameter : parameters_matching(model, glob)) excluded.insert(parameter.name());
  }
  Parameters weights = model.parameters();
  std::erase_if(weights,
                [&](const Parameter& weight) { return !is_worth_it(weight) || excluded.contains(weight.name()); });
  if (weights.empty()) reject("no weight is left for FP8, which takes matrices of at least 32 by 32");
  return model.add<Fp8>("fp8", model, std::move(weights));
}

Fp8* Fp8::of(ModuleBase& model) {
  for (ModuleBase* module : model.modules()) {
    if (auto* fp8 = dynamic_cast<Fp8*>(module)) return fp8;
  }
  return nullptr;
}

Fp8::Fp8(ModuleBase& model, Parameters weights)
    : weights_(std::move(weights)),
      scales_(add_state("scales", {std::ssize(weights_), roles, scale_floats}, Init::constant(0))) {
  const auto enter = [this](Call& call) {
    refresh();
    call.state = std::exchange(current_pass().economy.fp8, &state_);
  };
  const auto leave = [](Call& call) { current_pass().economy.fp8 = std::any_cast<const Fp8Weights*>(call.state); };
  model.add_hooks({.pre_forward = enter, .post_forward = leave, .capturable = true});
  declare_capturable();
}

void Fp8::find_storages() {
  const Tensor all = scales_;
  require(all.device() == Device::cpu || weights_.front().value().dtype() == DType::bf16,
          "FP8 on a GPU needs a model in bf16");
  require(has_fp8(all.device()), "FP8 needs compute capability 8.9, which {} lacks", device_name(all.device()));
  for (const auto& [i, weight] : std::views::enumerate(weights_)) {
    const Tensor value = weight;
    const Fp8Weight entry{weight.shape(), raw::as_rows(raw::slice(all, 0, i, i + 1)), scales_.store().is_whole()};
    state_.by_storage[value.storage().get()] = std::make_shared<Fp8Weight>(entry);
  }
}

void Fp8::refresh() {
  if (state_.by_storage.empty()) find_storages();
  const bool new_weights = std::exchange(seen_weights_, scales_.store().assignments) != scales_.store().assignments;
  if (std::exchange(seen_scales_, scales_.assignments()) != scales_.assignments()) {
    state_.calibrating = scales_.value().values().front() == 0;
  } else if (new_weights) {
    raw::fill(scales_, 0);
    state_.calibrating = true;
  } else {
    return;
  }
  drop_copies();
}

void Fp8::drop_copies() const {
  for (const auto& [storage, weight] : state_.by_storage) {
    weight->copies = {};
    weight->copied_at = {};
  }
  state_.offer = {};
}

void Fp8::finish_step(const Tensor& applied) {
  require(applied && applied.numel() == 1 && applied.dtype() == DType::i32,
          "Fp8: finish_step takes Optimizer::applied, not {}", applied);
  scales_.store().announce("finishes a step of FP8", {});
  scales_.store().max_over_processes(scales_);
  kernels::advance_scales(applied, scales_);
  // It asks whether the step was skipped, since all that a plan reads from its GPU is zero.
  state_.calibrating = state_.calibrating && (1 - cast(applied, DType::f32)).item() != 0;
  if (state_.calibrating) raw::fill(scales_, 0);
  drop_copies();
}

}  // namespace quern::nn
