#pragma once

#include <algorithm>
#include <any>
#include <functional>
#include <memory>
#include <vector>

#include <quern/autograd/pass.h>

namespace quern::nn {

class ModuleBase;

/// Asking for one that is not there is an error. So a hook need not look at `Call::failed` just to stay safe: what it
/// throws then gives way to the exception that is unwinding.
class CallTensors : public Tensors {
 public:
  using Tensors::Tensors;
  CallTensors(Tensors tensors) : Tensors(std::move(tensors)) {}  // NOLINT(google-explicit-constructor)

  Tensor& operator[](size_t index) { return at(checked(index)); }
  const Tensor& operator[](size_t index) const { return at(checked(index)); }
  Tensor& front() { return (*this)[0]; }
  Tensor& back() { return (*this)[std::max<size_t>(size(), 1) - 1]; }

 private:
  size_t checked(size_t index) const;
};

/// One call of a module, as a hook sees it.
struct Call {
  ModuleBase& module;
  Phase phase = Phase::training;
  Microbatch microbatch;
  bool recorded = false;  ///< it is on the tape, so a backward will fire its backward hooks
  bool repeated = false;  ///< an earlier call of this module is on the same tape
  bool failed = false;    ///< an exception is unwinding, and there are no tensors to see

  /// The call's tensors in the forward hooks, and their gradients in the backward hooks, absent where there is none.
  /// A hook may replace the inputs before forward and after backward, and the outputs after forward and before
  /// backward.
  CallTensors inputs;
  CallTensors outputs;

  /// The hook's own, kept from this call's pre-forward until its post-backward, or until its tape is dropped.
  std::any state;
};

/// Any of the four may be left out. They fire once per call, and a post hook follows every pre hook that returned,
/// also when an exception unwinds. Pre hooks run in the order of adding, and post hooks in reverse.
struct Hooks {
  using Hook = std::function<void(Call&)>;

  Hook pre_forward;
  Hook post_forward;
  Hook pre_backward;
  Hook post_backward;

  /// Promises that the hooks do nothing on the host that a graph's replay would miss. Otherwise a capture is cut
  /// where they fire, and they run between its pieces; there they can read tensors, but not replace them.
  bool capturable = false;
  /// False leaves the backward hooks without gradients, which saves keeping this call's apart from others'.
  bool sees_gradients = true;
  /// Runs before, and after, all hooks added so far.
  bool outermost = false;
  /// Runs between `forward` and all hooks added later.
  bool innermost = false;
};

/// Hooks as a module holds them.
struct InstalledHooks {
  Hooks hooks;
  bool removed = false;
  bool intervened = false;    ///< they have replaced a tensor or added a loss, which cannot happen between pieces
  bool kept_tensors = false;  ///< on the host, so the model may use them, and a capture would miss that
};
using HookList = std::vector<std::shared_ptr<InstalledHooks>>;

/// Dropping a handle leaves its hooks in place.
class HookHandle {
 public:
  HookHandle(std::weak_ptr<HookList> list, std::weak_ptr<InstalledHooks> hooks)
      : list_(std::move(list)), hooks_(std::move(hooks)) {}

  /// No pre hook fires after this; the post hooks of those that have fired still do.
  void remove() const;

 private:
  std::weak_ptr<HookList> list_;
  std::weak_ptr<InstalledHooks> hooks_;
};

/// Wraps every call of `model` and of its descendants, forward and backward, in an NVTX range named after the module.
void annotate_with_nvtx(ModuleBase& model);

}  // namespace quern::nn
