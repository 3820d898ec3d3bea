// What the door needs from a device. The CPU and CUDA keep the same contract.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace quern::runtime {

/// A launch's position in its stream, from 1. A capture counts afresh.
using Ticket = int64_t;
/// The body of a launch; see Launch::submit.
using Work = std::function<void()>;
using HostReader = std::function<void(std::span<const std::byte>)>;

/// A launch that takes at least some time, as a modelled collective does.
struct Stall {
  struct Copy {
    const std::byte* from = nullptr;
    std::byte* to = nullptr;
    int64_t bytes = 0;
  };

  double microseconds = 0;
  int multiprocessors = 0;   ///< that a GPU keeps from other kernels meanwhile
  std::vector<Copy> copies;  ///< made meanwhile
};

class Queue {
 public:
  virtual ~Queue() = default;

  virtual void run(Work work) = 0;
  /// Marks everything queued so far as done up to `ticket`.
  virtual void signal(Ticket ticket) = 0;
  virtual void wait(Queue& other, Ticket ticket) = 0;
  /// Blocks the host.
  virtual void synchronize(Ticket ticket) = 0;
  /// Notes when the queue gets here. The result gives that time in microseconds, after a synchronize.
  virtual std::function<double()> timestamp() = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  virtual int compute_capability() const { return 0; }
  /// Null when the device is full.
  virtual std::byte* allocate(int64_t bytes) = 0;
  virtual void release(std::byte* memory) = 0;
  /// Host memory that queued work can write while the host does something else. Any thread may ask for it.
  virtual std::shared_ptr<std::byte> allocate_on_host(size_t bytes) = 0;
  virtual std::unique_ptr<Queue> make_queue(bool urgent) = 0;

  virtual void begin_capture(Queue& origin) = 0;
  /// Returns the work that replays the capture.
  virtual Work end_capture(Queue& origin) = 0;

  /// `from` need only live until the work has been passed to `run`.
  virtual Work upload(std::span<const std::byte> from, std::byte* to) = 0;
  /// `to` must live until the work is done.
  virtual Work download(std::span<const std::byte> from, std::byte* to) = 0;
  virtual Work show(std::span<const std::byte> from, HostReader reader) = 0;
  /// `to` lies in memory from `allocate_on_host`.
  virtual Work store(int32_t value, int32_t& to) = 0;
  virtual Work stall(const Stall& stall) = 0;
  /// Sets every bit, which is NaN in f32 and bf16.
  virtual Work fill_with_nan(std::span<std::byte> memory) = 0;

  /// Timestamps may lose precision as they grow; this makes them count from now.
  virtual void restart_clock() {}

  /// Throws, once, the first error that queued work has met.
  virtual void throw_pending_error() = 0;
};

std::unique_ptr<Backend> make_cpu_backend();
std::unique_ptr<Backend> make_cuda_backend(int gpu);
int count_cuda_devices();

}  // namespace quern::runtime
