// A hook that is not capturable runs on the host, between two pieces of a graph, on every replay.
#include <algorithm>

#include <quern/core/graph.h>
#include <quern/core/storage.h>
#include <quern/nn/hooked_call.h>
#include <quern/nn/module.h>

namespace quern::nn {
namespace {

bool replay_hook(const Hooks::Hook& hook, Call call, std::any& state) {
  Pass pass{.training = call.phase != Phase::evaluation, .records = false, .microbatch = call.microbatch};
  const PassScope scope(pass);
  return run_hook(hook, call, state);
}

/// A call at one point of a capture, to be shown to a hook at that point of every replay.
struct Snapshot {
  Call call;
  /// Where a sharded weight is gathered is the host's knowledge, which a replay does not renew.
  std::vector<std::pair<std::shared_ptr<Storage>, Storage>> weights;

  explicit Snapshot(Call original) : call(std::move(original)) {
    for (CallTensors* tensors : {&call.inputs, &call.outputs})
      std::ranges::transform(*tensors, tensors->begin(), Graph::peek);
    for (const Parameter& parameter : call.module.parameters()) {
      const Tensor value = parameter.value();
      if (value.storage()->is_bound()) weights.emplace_back(value.storage(), *Graph::peek(value).storage());
    }
  }

  bool show(const Hooks::Hook& hook, std::any& state) {
    const auto swap_weights = [&] {
      for (auto& [storage, captured] : weights) storage->swap_memory(captured);
    };
    swap_weights();
    const ScopeExit restore(swap_weights);
    bool intervened = false;
    Graph::lend(call.inputs, [&](Tensors inputs) {
      Graph::lend(call.outputs, [&](Tensors outputs) {
        Call shown = call;
        shown.inputs = std::move(inputs);
        shown.outputs = std::move(outputs);
        intervened = replay_hook(hook, std::move(shown), state);
      });
    });
    return intervened;
  }
};

/// A post hook whose pre hook has fired in a replay. No module call is on the stack there for an exception to unwind.
struct Debt {
  const std::any* state;
  std::function<void()> fire_as_failed;
};

std::shared_ptr<std::vector<Debt>> debts_of_this_capture() {
  static int64_t epoch = -1;
  static std::weak_ptr<std::vector<Debt>> latest;
  auto debts = std::exchange(epoch, Graph::epoch()) == Graph::epoch() ? latest.lock() : nullptr;
  if (!debts) latest = debts = std::make_shared<std::vector<Debt>>();
  return debts;
}

}  // namespace

void HookedCall::fire_between_pieces(const Listener& listener, Point point) {
  const bool forward = point == &Hooks::pre_forward || point == &Hooks::post_forward;
  const Point post = forward ? &Hooks::post_forward : &Hooks::post_backward;
  const Call failure{call_.module, call_.phase, call_.microbatch, call_.recorded, call_.repeated, /*failed=*/true};
  const Debt debt{listener.state.get(), [listener, post, failure] {
                    replay_hook(listener.installed->hooks.*post, failure, *listener.state);
                  }};

  auto at_cut = [listener, point, post, debt, debts = debts_of_this_capture(), alive = module_alive_,
                 seen = Snapshot(call_)]() mutable {
    InstalledHooks& installed = *listener.installed;
    const bool owed = std::erase_if(*debts, [&](const Debt& other) { return other.state == debt.state; }) > 0;
    if (installed.removed && (point != post || !owed)) return;
    require(!alive.expired(), "a module was destroyed before a replay of its call");
    bool failed = true;
    const ScopeExit pay([&] {
      if (failed) unwind(*debts, [](const Debt& each) { each.fire_as_failed(); });
    });
    failed = seen.show(installed.hooks.*point, *listener.state);
    if (point != post && installed.hooks.*post) debts->push_back(debt);
    installed.intervened |= failed;
    require(!failed,
            "a hook on {} replaced a tensor between two pieces of a graph, which cannot follow that; declare the hook "
            "capturable, or run without graphs",
            seen.call.module.label());
  };
  Graph::cut(std::move(at_cut), "a hook on " + call_.module.label());
}

}  // namespace quern::nn
