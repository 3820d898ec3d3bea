#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <quern/core/error.h>

namespace quern {

/// A process drives the CPU and at most one GPU.
enum class Device : uint8_t { cpu, cuda };

constexpr std::string_view to_string(Device device) { return device == Device::cpu ? "cpu" : "cuda"; }

/// 0 without a driver, and in a build without CUDA.
int gpu_count();
/// Chooses this process's GPU. Call it before the first CUDA tensor is made.
void select_gpu(int index);
/// Such as "NVIDIA H100 80GB HBM3".
std::string device_name(Device device);
/// Of this process's GPU, such as 90 for an H100's 9.0.
int compute_capability();
/// The CPU emulates FP8 products.
inline bool has_fp8(Device device) { return device == Device::cpu || compute_capability() >= 89; }

/// Where new tensors go: the GPU if there is one, until this is changed.
Device default_device();
void set_default_device(Device device);

/// Waits for every stream, and throws the first error that a kernel met.
void synchronize(Device device = default_device());

struct MemoryStats {
  int64_t used = 0;                ///< bytes in live tensors
  int64_t peak = 0;                ///< the largest `used` since `reset_peak_memory`
  int64_t reserved = 0;            ///< bytes taken from the device, cache included
  int64_t device_allocations = 0;  ///< how often the device was asked for memory
};
MemoryStats memory_stats(Device device = default_device());
void reset_peak_memory(Device device = default_device());

/// Process-wide switches. Set them before the work that they should affect.
struct Settings {
  bool deterministic = false;      ///< the same bits on every GPU run; the CPU always gives them
  bool stress = false;             ///< delay streams at random, and fill fresh and freed memory with NaN
  bool exact_allocations = false;  ///< give each tensor an allocation of its own size, so that sanitizers see overruns
  int cpu_threads = 0;             ///< threads that one CPU kernel uses; 0 for every available core
};
Settings& settings();

}  // namespace quern

template <>
struct fmt::formatter<quern::Device> : quern::FormatsAsString {};
