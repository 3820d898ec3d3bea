#include <algorithm>

#include <quern/autograd/blame.h>
#include <quern/core/graph.h>
#include <quern/core/storage.h>
#include <quern/nn/hooked_call.h>
#include <quern/nn/module.h>

namespace quern::nn {
namespace {

bool same_view(const Tensor& a, const Tensor& b) {
  if (!a || !b) return !a && !b;
  return a.storage() == b.storage() && a.offset() == b.offset() && a.shape() == b.shape() &&
         a.strides() == b.strides() && a.origin().slot == b.origin().slot;
}

Tensors take_all(const std::vector<std::shared_ptr<GradientSlot>>& slots) {
  Tensors gradients;
  for (const auto& slot : slots) gradients.push_back(slot ? slot->take() : Tensor());
  return gradients;
}

void put_back(const Tensors& gradients, const std::vector<std::shared_ptr<GradientSlot>>& slots) {
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (slots[i] && gradients[i]) slots[i]->add(gradients[i]);
  }
}

int64_t count_holders(const Call& call) {
  int64_t holders = 0;
  for (const CallTensors* tensors : {&call.inputs, &call.outputs}) {
    for (const Tensor& x : *tensors) holders += x ? x.storage().use_count() : 0;
  }
  return holders;
}

}  // namespace

bool run_hook(const Hooks::Hook& hook, Call& call, std::any& state) {
  const Tensors inputs = call.inputs;
  const Tensors outputs = call.outputs;
  const Tensor auxiliary_loss = current_pass().auxiliary_loss;
  std::swap(call.state, state);
  const ScopeExit keep_state([&] { std::swap(call.state, state); });
  hook(call);
  require(call.inputs.size() == inputs.size() && call.outputs.size() == outputs.size(),
          "a hook on {} changed the number of tensors; it may only replace them", call.module.label());
  const bool new_inputs = !std::ranges::equal(call.inputs, inputs, same_view);
  require(!new_inputs || outputs.empty(),
          "a hook on {} replaced an input after forward had used it; do that in pre_forward", call.module.label());
  return new_inputs || !std::ranges::equal(call.outputs, outputs, same_view) ||
         !same_view(current_pass().auxiliary_loss, auxiliary_loss);
}

HookedCall::HookedCall(Call call, const std::shared_ptr<HookList>& hooks)
    : call_(std::move(call)), module_alive_(hooks) {
  for (const auto& installed : *hooks) {
    listeners_.push_back({installed});
    const Hooks& own = installed->hooks;
    sees_gradients_ |= call_.recorded && own.sees_gradients && (own.pre_backward || own.post_backward);
  }
}

Tensors HookedCall::forward(Tensors inputs, const Body& body) {
  const auto tape = call_.recorded ? current_pass().tape : nullptr;
  isolate(inputs, input_slots_);
  if (tape) tape->open(shared_from_this());
  const ScopeExit close([&] {
    call_.inputs.clear();
    call_.outputs.clear();
    if (tape) tape->close(shared_from_this());
  });
  {
    const ScopeExit post([&] {
      if (call_.failed) call_.inputs.clear();
      fire_post(&Hooks::post_forward);
    });
    call_.inputs = std::move(inputs);
    try {
      fire_pre(&Hooks::pre_forward);
      call_.outputs = body(call_.inputs);
    } catch (...) {
      call_.failed = true;
      throw;
    }
  }
  isolate(call_.outputs, output_slots_);
  return std::move(call_.outputs);
}

/// Gives each tensor a slot that only this call's gradient passes through.
void HookedCall::isolate(Tensors& tensors, SharedSlots& slots) const {
  if (!sees_gradients_) return;
  for (Tensor& tensor : tensors) {
    tensor = record("hook", {tensor}, tensor, [](const Tensor& dy, Slots dx) { dx[0]->add(dy); });
    slots.push_back(tensor.origin().slot);
  }
}

void HookedCall::enter() {
  require(!module_alive_.expired(), "a module was destroyed before the backward of its call");
  outer_path_ = std::exchange(current_pass().frames.back().path, call_.module.path());
  call_.failed = false;
  call_.outputs = take_all(output_slots_);
  blaming("a hook", call_.module.path(), [&] {
    fire_pre(&Hooks::pre_backward);
    put_back(std::exchange(call_.outputs, {}), output_slots_);
  });
}

void HookedCall::leave(bool failed) {
  const ScopeExit restore([&] { current_pass().frames.back().path = outer_path_; });
  call_.failed = failed;
  call_.outputs.clear();
  if (!failed) call_.inputs = take_all(input_slots_);
  blaming("a hook", current_pass().frames.back().path, [&] {
    fire_post(&Hooks::post_backward);
    put_back(std::exchange(call_.inputs, {}), input_slots_);
  });
}

void HookedCall::fire_pre(Point point) {
  for (const Listener& listener : listeners_) {
    if (listener.installed->removed) continue;
    fire(listener, point);
    owed_.push_back(&listener);
  }
}

void HookedCall::fire_post(Point point) {
  unwind(owed_, [&](const Listener* listener) {
    try {
      fire(*listener, point);
    } catch (...) {
      call_.failed = true;
      call_.inputs.clear();
      call_.outputs.clear();
      throw;
    }
  });
}

void HookedCall::fire(const Listener& listener, Point point) {
  InstalledHooks& installed = *listener.installed;
  if (!(installed.hooks.*point)) return;
  if (!installed.hooks.capturable && Graph::capturing()) {
    fire_between_pieces(listener, point);
    return;
  }
  const auto run = [&] { installed.intervened |= run_hook(installed.hooks.*point, call_, *listener.state); };
  if (installed.hooks.capturable) {
    run();
  } else {
    const int64_t before = count_holders(call_);
    installed.kept_tensors |= leaves_tensors(run) || count_holders(call_) > before;
  }
}

}  // namespace quern::nn
