#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include <cudaTypedefs.h>

#include <quern/core/cuda/handles.h>
#include <quern/core/cuda/host_memory.h>
#include <quern/core/cuda/stall.h>
#include <quern/core/runtime/first_error.h>
#include <quern/core/runtime/runtime.h>
#include <quern/core/scope_exit.h>

namespace quern::cuda {
namespace {

using runtime::Ticket;
using runtime::Work;

/// One for each op that takes indices.
using IndexFaults = std::array<IndexFault, 16>;

struct Context {
  int gpu = 0;
  cudaDeviceProp properties{};
  cudaStream_t stream = nullptr;
  bool capturing = false;
  IndexFaults* faults = nullptr;
  std::vector<std::string_view> fault_ops;  ///< in the order of their first launch
};
Context context;

/// The events of a stream's latest launches. Waiting for an older one waits for the oldest that is left.
class EventRing {
 public:
  cudaEvent_t renew(Ticket ticket) {
    latest_ = ticket;
    Event& event = events_[ticket % size];
    if (!event) event = make_event();
    return event.get();
  }
  cudaEvent_t at(Ticket ticket) const { return events_[std::max(ticket, latest_ - size + 1) % size].get(); }

 private:
  static constexpr Ticket size = 4096;
  std::array<Event, size> events_;
  Ticket latest_ = 0;
};

class CudaQueue final : public runtime::Queue {
 public:
  CudaQueue(bool urgent, Event epoch) : epoch_(std::move(epoch)) {
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? highest : lowest));
    stream_ = {stream, cudaStreamDestroy};
  }

  cudaStream_t handle() const { return stream_.get(); }

  void run(Work work) override {
    check(cudaSetDevice(context.gpu));  // the choice is per thread
    const Override current(context.stream, handle());
    work();
    check(cudaGetLastError());
  }

  void signal(Ticket ticket) override { check(cudaEventRecord(ring().renew(ticket), handle())); }

  void wait(Queue& other, Ticket ticket) override {
    check(cudaStreamWaitEvent(handle(), dynamic_cast<CudaQueue&>(other).ring().at(ticket)));
  }

  void synchronize(Ticket ticket) override {
    if (ticket > 0) check(cudaEventSynchronize(eager_.at(ticket)));
  }

  std::function<double()> timestamp() override {
    const Event event = make_event(cudaEventDefault);
    check(cudaEventRecord(event.get(), handle()));
    return [event, epoch = epoch_] {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, epoch.get(), event.get()));
      return 1e3 * milliseconds;
    };
  }

 private:
  EventRing& ring() { return context.capturing ? captured_ : eager_; }

  std::shared_ptr<CUstream_st> stream_;
  Event epoch_;
  EventRing eager_;
  EventRing captured_;
};

/// Pinned memory through which a copy passes, so that the host need not wait for it.
struct Staging {
  explicit Staging(size_t bytes) : size(std::bit_ceil(bytes)), memory(make_pinned<std::byte>(size)) {}

  size_t size;
  std::shared_ptr<std::byte> memory;
  Event free = make_event();
  std::function<void()> then_on_host;
};

class CudaBackend final : public runtime::Backend {
 public:
  explicit CudaBackend(int gpu) {
    context.gpu = gpu;
    check(cudaSetDevice(gpu));
    check(cudaGetDeviceProperties(&context.properties, gpu));
    faults_ = make_pinned<IndexFaults>(1);
    *(context.faults = faults_.get()) = {};
    epoch_ = make_event(cudaEventDefault);
    restart_clock();
  }

  std::string name() const override { return context.properties.name; }
  int compute_capability() const override { return 10 * context.properties.major + context.properties.minor; }

  std::byte* allocate(int64_t bytes) override {
    check(cudaSetDevice(context.gpu));
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      return nullptr;
    }
    check(status);
    return static_cast<std::byte*>(memory);
  }

  void release(std::byte* memory) override { check(cudaFree(memory)); }

  std::shared_ptr<std::byte> allocate_on_host(size_t bytes) override {
    check(cudaSetDevice(context.gpu));
    return pin_host_memory(bytes);
  }

  std::unique_ptr<runtime::Queue> make_queue(bool urgent) override {
    return std::make_unique<CudaQueue>(urgent, epoch_);
  }

  void begin_capture(runtime::Queue& origin) override {
    // Relaxed, so that the allocator and the libraries may still take memory; the door does the refusing.
    check(cudaStreamBeginCapture(dynamic_cast<CudaQueue&>(origin).handle(), cudaStreamCaptureModeRelaxed));
    context.capturing = true;
  }

  Work end_capture(runtime::Queue& origin) override {
    context.capturing = false;
    auto staging = std::exchange(captured_staging_, {});
    cudaGraph_t raw_graph = nullptr;
    check(cudaStreamEndCapture(dynamic_cast<CudaQueue&>(origin).handle(), &raw_graph));
    const std::shared_ptr<CUgraph_st> graph(raw_graph, cudaGraphDestroy);
    cudaGraphExec_t raw_executable = nullptr;
    check(cudaGraphInstantiate(&raw_executable, graph.get(), cudaGraphInstantiateFlagUseNodePriority));
    const std::shared_ptr<CUgraphExec_st> executable(raw_executable, [staging](cudaGraphExec_t done) {
      if (!staging.empty()) cudaDeviceSynchronize();  // a replay in flight still calls into them
      cudaGraphExecDestroy(done);
    });
    return [executable] { check(cudaGraphLaunch(executable.get(), stream())); };
  }

  Work upload(std::span<const std::byte> from, std::byte* to) override {
    // CUDA stages pageable memory itself, but may make the host wait; for one-off large copies that is right.
    if (from.size() > max_staged) return copy(from, to);
    return [this, from, to] {
      Staging& staging = idle_staging(from.size());
      std::ranges::copy(from, staging.memory.get());
      copy({staging.memory.get(), from.size()}, to)();
      check(cudaEventRecord(staging.free.get(), stream()));
    };
  }

  Work download(std::span<const std::byte> from, std::byte* to) override { return copy(from, to); }

  Work show(std::span<const std::byte> from, runtime::HostReader reader) override {
    return [this, from, reader = std::move(reader)] {
      Staging& staging = context.capturing ? *captured_staging_.emplace_back(std::make_shared<Staging>(from.size()))
                                           : idle_staging(from.size());
      const std::span<const std::byte> host(staging.memory.get(), from.size());
      staging.then_on_host = [this, reader, host] { error_.guard([&] { reader(host); }); };
      copy(from, staging.memory.get())();
      check(cudaLaunchHostFunc(stream(), [](void* done) { static_cast<Staging*>(done)->then_on_host(); }, &staging));
      if (!context.capturing) check(cudaEventRecord(staging.free.get(), stream()));
    };
  }

  /// Unlike a kernel or a copy, this waits for no multiprocessor or copy engine to come free.
  Work store(int32_t value, int32_t& to) override {
    static const auto write = driver_function<PFN_cuStreamWriteValue32_v11070>("cuStreamWriteValue32");
    return [value, address = reinterpret_cast<CUdeviceptr>(&to)] {
      const CUresult status = write(stream(), address, value, CU_STREAM_WRITE_VALUE_DEFAULT);
      require(status == CUDA_SUCCESS, "CUDA: cuStreamWriteValue32 failed with error {}", static_cast<int>(status));
    };
  }

  Work stall(const runtime::Stall& stall) override {
    return [stall] { cuda::stall(stall); };
  }

  Work fill_with_nan(std::span<std::byte> memory) override {
    return [memory] { check(cudaMemsetAsync(memory.data(), 0xff, memory.size(), stream())); };
  }

  void restart_clock() override {
    check(cudaEventRecord(epoch_.get(), cudaStreamPerThread));
    check(cudaEventSynchronize(epoch_.get()));
  }

  void throw_pending_error() override {
    error_.rethrow();
    for (size_t i = 0; i < context.fault_ops.size(); ++i) {
      if ((*faults_)[i].limit == 0) continue;
      const IndexFault fault = std::exchange(*faults_, {})[i];
      fail("{}: index {} is out of range for size {}", context.fault_ops[i], fault.index, fault.limit);
    }
  }

 private:
  static constexpr size_t max_staged = 16 << 20;

  static Work copy(std::span<const std::byte> from, std::byte* to) {
    return [from, to] { check(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyDefault, stream())); };
  }

  Staging& idle_staging(size_t bytes) {
    for (const auto& staging : staging_) {
      if (staging->size == std::bit_ceil(bytes) && cudaEventQuery(staging->free.get()) == cudaSuccess) return *staging;
    }
    return *staging_.emplace_back(std::make_shared<Staging>(bytes));
  }

  std::shared_ptr<IndexFaults> faults_;
  Event epoch_;
  runtime::FirstError error_;
  std::vector<std::shared_ptr<Staging>> staging_;
  std::vector<std::shared_ptr<Staging>> captured_staging_;
};

}  // namespace

void check(cudaError_t status, std::source_location where) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail("CUDA: {} ({}:{})", cudaGetErrorString(status), where.file_name(), where.line());
}

cudaStream_t stream() { return context.stream; }

bool stream_is_capturing() { return context.capturing; }

const cudaDeviceProp& properties() { return context.properties; }

std::byte* scratch_bytes(int64_t bytes) { return runtime::Runtime::of(Device::cuda).scratch(bytes); }

int multiprocessors_for(double work) {
  constexpr double work_per_microsecond = 650e6;
  const int all = context.properties.multiProcessorCount;
  const int held = runtime::Runtime::of(Device::cuda).held_multiprocessors(work / work_per_microsecond);
  return all - std::min(held, all / 2);
}

IndexFault* index_fault(const char* op) {
  auto& ops = context.fault_ops;
  if (!std::ranges::contains(ops, op)) ops.emplace_back(op);
  return &context.faults->at(std::ranges::find(ops, op) - ops.begin());
}

}  // namespace quern::cuda

namespace quern::runtime {

std::unique_ptr<Backend> make_cuda_backend(int gpu) { return std::make_unique<cuda::CudaBackend>(gpu); }

int count_cuda_devices() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

}  // namespace quern::runtime
