// One rank plays all the members: it copies its own data to where the others' would land, and then holds the stream
// for as long as a ring over the modelled link would take.
#include <quern/core/kernels/random.h>
#include <quern/core/launch.h>
#include <quern/core/raw.h>
#include <quern/core/runtime/runtime.h>
#include <quern/dist/comm/transport.h>

namespace quern::dist {
namespace {

double bytes_of(const Tensor& x) { return static_cast<double>(x.numel() * size_of(x.dtype())); }

class ModelledCommunicator final : public Communicator {
 public:
  ModelledCommunicator(int rank, int size, Stream stream, const LinkModel& link)
      : Communicator(rank, size, stream), link_(link) {}

 private:
  void launch_all_gather(const Tensor& part, const Tensor& whole) override {
    raw::copy(raw::reshape(part, {1, part.numel()}), by_rank(whole));
    hold("all_gather", (size() - 1) * bytes_of(part), {part}, {whole});
  }

  void launch_reduce_scatter(const Tensor& whole, const Tensor& part) override {
    raw::copy(raw::slice(by_rank(whole), 0, rank(), rank() + 1), raw::reshape(part, {1, part.numel()}));
    hold("reduce_scatter", (size() - 1) * bytes_of(part), {whole}, {part});
  }

  void launch_all_reduce(const Tensor& x, Reduction /*reduction*/) override {
    hold("all_reduce", 2 * (size() - 1) * bytes_of(x) / size(), {}, {x});
  }

  void launch_exchange(const char* name, const std::vector<Message>& sends,
                       const std::vector<Message>& receives) override {
    const auto [from, sent] = tensors_and_remote_bytes(sends);
    const auto [to, received] = tensors_and_remote_bytes(receives);
    for (size_t i = 0; i < to.size(); ++i) {
      const bool echoes = i < from.size() && from[i].shape() == to[i].shape() && from[i].dtype() == to[i].dtype();
      raw::copy(echoes ? from[i] : noise_like(to[i]), to[i]);
    }
    hold(name, std::max(sent, received), from, to);
  }

  std::pair<Tensors, double> tensors_and_remote_bytes(const std::vector<Message>& messages) const {
    std::pair<Tensors, double> result;
    for (const auto& [tensor, peer] : messages) {
      result.first.push_back(tensor);
      if (peer != rank()) result.second += bytes_of(tensor);
    }
    return result;
  }

  Tensor by_rank(const Tensor& whole) const { return raw::reshape(whole, {size(), whole.numel() / size()}); }

  static Tensor noise_like(const Tensor& x) {
    Tensor noise = Tensor::empty(x.shape(), DType::f32, x.device());
    kernels::sample({.spread = 0.02F}, 0, 0, {}, noise);
    return noise;
  }

  void hold(const char* name, double bytes, const Tensors& reads, const Tensors& writes) const {
    if (size() == 1) return;
    Launch launch(name);
    for (const Tensor& x : reads) launch.read(x);
    for (const Tensor& x : writes) launch.write(x);
    const double microseconds = link_.latency_us + 1e6 * bytes / link_.bytes_per_second;
    launch.submit(runtime::Runtime::of(launch.device()).backend().stall(microseconds, link_.multiprocessors));
  }

  LinkModel link_;
};

}  // namespace

std::unique_ptr<Communicator> make_modelled_communicator(int rank, int size, Stream stream, const LinkModel& link) {
  return std::make_unique<ModelledCommunicator>(rank, size, stream, link);
}

}  // namespace quern::dist
