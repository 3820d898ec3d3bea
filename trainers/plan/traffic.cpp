#include <quern/dist/comm/transport.h>
#include <quern/trainers/plan/traffic.h>

namespace quern::trainers {
namespace {

/// Over this link a collective takes as many microseconds as it has bytes.
constexpr dist::LinkModel byte_clock{.bytes_per_second = 1e6, .latency_us = 0, .multiprocessors = 0};

class CountingCommunicator final : public dist::Communicator {
 public:
  CountingCommunicator(int rank, int size, Stream stream, Traffic& traffic)
      : Communicator(rank, size, stream, byte_clock), traffic_(traffic) {}

 private:
  void launch_all_gather(const Tensor& /*part*/, const Tensor& /*whole*/) override {
    traffic_.gathers += expected_us();
  }
  void launch_reduce_scatter(const Tensor& /*whole*/, const Tensor& /*part*/) override {
    traffic_.reductions += expected_us();
  }
  void launch_all_reduce(const Tensor& /*x*/, dist::Reduction /*reduction*/) override {
    traffic_.reductions += expected_us();
  }
  void launch_exchange(const char* name, const std::vector<dist::Message>& /*sends*/,
                       const std::vector<dist::Message>& /*receives*/) override {
    (std::string_view(name) == "all_to_all" ? traffic_.all_to_all : traffic_.pipeline) += expected_us();
  }

  Traffic& traffic_;
};

class CountingTransport final : public dist::Transport {
 public:
  explicit CountingTransport(Traffic& traffic) : traffic_(traffic) {}

 private:
  std::unique_ptr<dist::Channel> open(std::string_view name) override { fail("a plan has no channel {}", name); }

  std::unique_ptr<dist::Communicator> connect(const std::vector<int>& members, int position, Stream stream) override {
    return std::make_unique<CountingCommunicator>(position, static_cast<int>(members.size()), stream, traffic_);
  }

  Traffic& traffic_;
};

}  // namespace

dist::World counting_world(int rank, int size, Traffic& traffic) {
  const auto transport = std::make_shared<CountingTransport>(traffic);
  transport->rank = rank;
  transport->size = size;
  transport->device = Device::cuda;
  return dist::World(transport);
}

}  // namespace quern::trainers
