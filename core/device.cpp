#include <optional>

#include <quern/build_options.h>
#include <quern/core/device.h>
#include <quern/core/runtime/callback.h>
#include <quern/core/runtime/counting.h>
#include <quern/core/runtime/runtime.h>

namespace quern {
namespace {

struct Selection {
  std::optional<Device> default_device;
  int gpu = 0;
  bool gpu_in_use = false;
  bool only_counts = false;
};
Selection selection;

std::unique_ptr<runtime::Backend> open_gpu() {
  if (selection.only_counts) return runtime::make_counting_backend();
#if QUERN_WITH_CUDA
  if (gpu_count() == 0) reject("CUDA was asked for, but no GPU was found");
  selection.gpu_in_use = true;
  return runtime::make_cuda_backend(selection.gpu);
#else
  reject("CUDA was asked for, but this build of Quern has none");
#endif
}

}  // namespace

// Never destroyed: tensors in static storage may outlive any static that is.
runtime::Runtime& runtime::Runtime::of(Device device) {
  require(!in_callback,
          "a kernel, or a callback of when_ready, cannot use tensors or the device, only the values that it is given");
  if (device == Device::cpu) {
    static auto* const cpu = new Runtime(device, make_cpu_backend());
    return *cpu;
  }
  static auto* const cuda = new Runtime(device, open_gpu());
  return *cuda;
}

void runtime::use_counting_gpu() {
  require(!selection.gpu_in_use, "a real GPU is already in use");
  selection.only_counts = true;
}

bool runtime::gpu_only_counts() { return selection.only_counts; }

int gpu_count() {
#if QUERN_WITH_CUDA
  static const int count = runtime::count_cuda_devices();
  return count;
#else
  return 0;
#endif
}

void select_gpu(int index) {
  require(index >= 0 && index < gpu_count(), "there is no GPU {}: {} were found", index, gpu_count());
  require(!selection.gpu_in_use || index == selection.gpu, "GPU {} is already in use; choose one before making tensors",
          selection.gpu);
  selection.gpu = index;
}

std::string device_name(Device device) { return runtime::Runtime::of(device).backend().name(); }

int compute_capability() { return runtime::Runtime::of(Device::cuda).backend().compute_capability(); }

Device default_device() {
  if (selection.default_device) return *selection.default_device;
  return gpu_count() > 0 ? Device::cuda : Device::cpu;
}

void set_default_device(Device device) { selection.default_device = device; }

void synchronize(Device device) { runtime::Runtime::of(device).synchronize(); }

MemoryStats memory_stats(Device device) { return runtime::Runtime::of(device).memory_stats(); }

void reset_peak_memory(Device device) { runtime::Runtime::of(device).reset_peak_memory(); }

Settings& settings() {
  static Settings current;
  return current;
}

}  // namespace quern
