#include <algorithm>
#include <bit>

#include <quern/core/runtime/counting.h>

namespace quern::runtime {
namespace {

class DroppingQueue final : public Queue {
 public:
  void run(Work /*work*/) override {}
  void signal(Ticket /*ticket*/) override {}
  void wait(Queue& /*other*/, Ticket /*ticket*/) override {}
  void synchronize(Ticket /*ticket*/) override {}
  std::function<double()> timestamp() override {
    return [] { return 0.0; };
  }
};

class CountingBackend final : public Backend {
 public:
  std::string name() const override { return "a modelled H100"; }
  int compute_capability() const override { return 90; }

  std::byte* allocate(int64_t bytes) override {
    const uintptr_t address = next_address_;
    next_address_ += bytes;
    return std::bit_cast<std::byte*>(address);
  }
  void release(std::byte* /*memory*/) override {}
  std::shared_ptr<std::byte> allocate_on_host(size_t bytes) override {
    const auto memory = std::make_shared<std::vector<std::byte>>(bytes);
    return {memory, memory->data()};
  }
  std::unique_ptr<Queue> make_queue(bool /*urgent*/) override { return std::make_unique<DroppingQueue>(); }

  void begin_capture(Queue& /*origin*/) override {}
  Work end_capture(Queue& /*origin*/) override { return {}; }

  Work upload(std::span<const std::byte> /*from*/, std::byte* /*to*/) override { return {}; }
  Work download(std::span<const std::byte> from, std::byte* to) override {
    std::fill_n(to, from.size(), std::byte{});
    return {};
  }
  Work show(std::span<const std::byte> /*from*/, HostReader /*reader*/) override { return {}; }
  Work store(int32_t /*value*/, int32_t& /*to*/) override { return {}; }
  Work stall(const Stall& /*stall*/) override { return {}; }
  Work fill_with_nan(std::span<std::byte> /*memory*/) override { return {}; }
  void throw_pending_error() override {}

 private:
  uintptr_t next_address_ = uintptr_t{1} << 56;  ///< past any that a process can map
};

}  // namespace

std::unique_ptr<Backend> make_counting_backend() { return std::make_unique<CountingBackend>(); }

}  // namespace quern::runtime
