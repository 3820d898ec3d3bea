#pragma once

#include <quern/autograd/tape.h>
#include <quern/nn/hooks.h>

namespace quern::nn {

/// `state` is the hook's own. Returns whether it replaced a tensor or added a loss.
bool run_hook(const Hooks::Hook& hook, Call& call, std::any& state);

/// Fires the hooks of one module call: around its forward, and as its range on the tape.
class HookedCall final : public Tape::Range, public std::enable_shared_from_this<HookedCall> {
 public:
  using Body = std::function<Tensors(const Tensors&)>;

  HookedCall(Call call, const std::shared_ptr<HookList>& hooks);

  Tensors forward(Tensors inputs, const Body& body);

 private:
  using Point = Hooks::Hook Hooks::*;
  using SharedSlots = std::vector<std::shared_ptr<GradientSlot>>;
  struct Listener {
    std::shared_ptr<InstalledHooks> installed;
    std::shared_ptr<std::any> state = std::make_shared<std::any>();
  };

  void enter() override;
  void leave(bool failed) override;

  void fire_pre(Point point);
  void fire_post(Point point);
  void fire(const Listener& listener, Point point);
  void fire_between_pieces(const Listener& listener, Point point);
  void isolate(Tensors& tensors, SharedSlots& slots) const;

  Call call_;
  std::weak_ptr<HookList> module_alive_;
  std::string_view outer_path_;  ///< of the module whose backward this one's interrupts
  std::vector<Listener> listeners_;
  std::vector<const Listener*> owed_;  ///< those whose pre hook has returned and whose post hook is still to fire
  bool sees_gradients_ = false;
  SharedSlots input_slots_;
  SharedSlots output_slots_;
};

}  // namespace quern::nn
