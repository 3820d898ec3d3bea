#include <quern/core/profiler_range.h>
#include <quern/nn/module.h>

namespace quern::nn {

size_t CallTensors::checked(size_t index) const {
  require(index < size(),
          "a hook asked for tensor {} of {}; only post_forward and pre_backward see outputs, and pre_backward sees no "
          "inputs",
          index, size());
  return index;
}

void HookHandle::remove() const {
  const auto hooks = hooks_.lock();
  if (!hooks) return;
  hooks->removed = true;
  if (const auto list = list_.lock()) std::erase(*list, hooks);
}

void annotate_with_nvtx(ModuleBase& model) {
  const auto start = [](const char* suffix) {
    return [suffix](Call& call) { call.state = std::make_shared<ProfilerRange>(call.module.label() + suffix); };
  };
  const auto end = [](Call& call) { call.state.reset(); };
  for (ModuleBase* module : model.modules()) {
    module->add_hooks(
        {start(""), end, start(" backward"), end, /*capturable=*/true, /*sees_gradients=*/false, /*outermost=*/true});
  }
}

}  // namespace quern::nn
