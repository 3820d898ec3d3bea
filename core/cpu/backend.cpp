// The CPU as an asynchronous device: a stream is a thread, and a graph is a list of work for each stream that it used.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <vector>

#include <quern/core/cpu/worker.h>
#include <quern/core/error.h>
#include <quern/core/runtime/backend.h>

namespace quern::runtime {
namespace {

using cpu::Progress;
using cpu::Worker;

/// One stream's part of a capture.
struct Lane {
  std::vector<Work> work;
  std::shared_ptr<Progress> progress = std::make_shared<Progress>();
  Worker* replayer = nullptr;

  // A replay here would often come out right without a fork or a join, but CUDA needs both.
  bool is_origin = false;
  bool forked = false;  ///< its first act was to wait for a stream of the capture
  Ticket signalled = 0;
  Ticket joined = 0;  ///< how far the origin has waited for it
};

class CpuQueue final : public Queue {
 public:
  CpuQueue(FirstError& error, const bool& capturing) : error_(error), capturing_(capturing), worker_(error) {}

  void run(Work work) override {
    if (capturing_) {
      lane_.work.push_back(std::move(work));
    } else {
      worker_.push(std::move(work));
    }
  }

  void signal(Ticket ticket) override {
    if (capturing_) lane_.signalled = ticket;
    run([progress = progress(), ticket] { progress->reach(ticket); });
  }

  void wait(Queue& other, Ticket ticket) override {
    auto& awaited = dynamic_cast<CpuQueue&>(other);
    if (capturing_ && lane_.work.empty()) lane_.forked = awaited.lane_.is_origin || awaited.lane_.forked;
    if (lane_.is_origin) awaited.lane_.joined = std::max(awaited.lane_.joined, ticket);
    run([progress = awaited.progress(), ticket] { progress->wait_for(ticket); });
  }

  void synchronize(Ticket ticket) override { progress_->wait_for(ticket); }

  std::function<double()> timestamp() override {
    auto time = std::make_shared<std::chrono::steady_clock::time_point>();
    run([time] { *time = std::chrono::steady_clock::now(); });
    return [time] { return std::chrono::duration<double, std::micro>(time->time_since_epoch()).count(); };
  }

  void make_origin() { lane_.is_origin = true; }

  /// A replay is itself work on one of the streams, so its lanes run on second threads.
  Lane take_lane() {
    if (!lane_.work.empty() && !replayer_) replayer_ = std::make_unique<Worker>(error_);
    lane_.replayer = replayer_.get();
    return std::exchange(lane_, {});
  }

 private:
  std::shared_ptr<Progress> progress() const { return capturing_ ? lane_.progress : progress_; }

  FirstError& error_;
  const bool& capturing_;
  std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();
  Lane lane_;
  Worker worker_;
  std::unique_ptr<Worker> replayer_;
};

class CpuBackend final : public Backend {
 public:
  std::string name() const override { return "CPU"; }

  std::byte* allocate(int64_t bytes) override {
    return static_cast<std::byte*>(::operator new(static_cast<size_t>(bytes), alignment, std::nothrow));
  }

  void release(std::byte* memory) override { ::operator delete(memory, alignment); }

  std::shared_ptr<std::byte> allocate_on_host(size_t bytes) override {
    return {new std::byte[bytes], std::default_delete<std::byte[]>()};
  }

  std::unique_ptr<Queue> make_queue(bool /*urgent*/) override {
    auto queue = std::make_unique<CpuQueue>(error_, capturing_);
    queues_.push_back(queue.get());
    return queue;
  }

  void begin_capture(Queue& origin) override {
    capturing_ = true;
    dynamic_cast<CpuQueue&>(origin).make_origin();
  }

  Work end_capture(Queue& /*origin*/) override {
    capturing_ = false;
    auto lanes = std::make_shared<std::vector<Lane>>();
    for (CpuQueue* queue : queues_) {
      if (Lane lane = queue->take_lane(); !lane.work.empty()) lanes->push_back(std::move(lane));
    }
    for (const Lane& lane : *lanes) {
      if (lane.is_origin) continue;
      require(lane.forked, "a stream was used in a capture without being forked from it");
      require(lane.joined == lane.signalled, "a capture ended with a stream that was not joined");
    }
    return [this, lanes] { replay(*lanes); };
  }

  Work upload(std::span<const std::byte> from, std::byte* to) override {
    return [staged = std::vector(from.begin(), from.end()), to] { std::ranges::copy(staged, to); };
  }

  Work download(std::span<const std::byte> from, std::byte* to) override {
    return [from, to] { std::ranges::copy(from, to); };
  }

  Work show(std::span<const std::byte> from, HostReader reader) override {
    return [from, reader = std::move(reader)] { reader(from); };
  }

  Work store(int32_t value, int32_t& to) override {
    return [value, &to] { std::atomic_ref(to).store(value); };
  }

  Work stall(const Stall& stall) override {
    return [stall] {
      for (const auto& [from, to, bytes] : stall.copies) std::memmove(to, from, bytes);
      std::this_thread::sleep_for(std::chrono::duration<double, std::micro>(stall.microseconds));
    };
  }

  Work fill_with_nan(std::span<std::byte> memory) override {
    return [memory] { std::memset(memory.data(), 0xff, memory.size()); };
  }

  void throw_pending_error() override { error_.rethrow(); }

 private:
  static constexpr std::align_val_t alignment{256};
  static constexpr Ticket finished = INT64_MAX;

  void replay(const std::vector<Lane>& lanes) {
    for (const Lane& lane : lanes) lane.progress->reach(0);
    for (const Lane& lane : lanes) {
      lane.replayer->push([this, &lane, progress = lane.progress] {
        for (const Work& work : lane.work) error_.guard(work);
        progress->reach(finished);
      });
    }
    for (const Lane& lane : lanes) lane.progress->wait_for(finished);
  }

  FirstError error_;
  bool capturing_ = false;
  std::vector<CpuQueue*> queues_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace quern::runtime
