// One rank plays all the members: it holds its stream for as long as the link would take, and meanwhile copies its
// own data to where the others' would land.
#include <cmath>

#include <quern/core/kernels/random.h>
#include <quern/core/launch.h>
#include <quern/core/raw.h>
#include <quern/core/runtime/runtime.h>
#include <quern/dist/comm/transport.h>

namespace quern::dist {
namespace {

class ModelledCommunicator final : public Communicator {
 public:
  using Communicator::Communicator;

  /// A link that costs nothing is what the others are compared with, so it does not even copy.
  Tensors all_to_all(const Tensors& outgoing) override {
    return std::isinf(link().bytes_per_second) ? outgoing : Communicator::all_to_all(outgoing);
  }

 private:
  using Copies = std::vector<std::pair<Tensor, Tensor>>;

  void launch_all_gather(const Tensor& part, const Tensor& whole) override {
    Copies copies;
    for (int member = 0; member < size(); ++member) copies.emplace_back(part, part_of(whole, member));
    hold("all_gather", copies);
  }

  void launch_reduce_scatter(const Tensor& whole, const Tensor& part) override {
    hold("reduce_scatter", {{part_of(whole, rank()), part}}, whole);
  }

  void launch_all_reduce(const Tensor& x, Reduction /*reduction*/) override { hold("all_reduce", {{x, x}}); }

  void launch_exchange(const char* name, const std::vector<Message>& sends,
                       const std::vector<Message>& receives) override {
    Copies copies;
    for (size_t i = 0; i < std::max(sends.size(), receives.size()); ++i) {
      const Tensor from = i < sends.size() ? sends[i].tensor : Tensor();
      const Tensor to = i < receives.size() ? receives[i].tensor : from;
      const bool echoes = from && from.shape() == to.shape() && from.dtype() == to.dtype();
      copies.emplace_back(echoes ? from : noise_like(to), to);
    }
    hold(name, copies);
  }

  Tensor part_of(const Tensor& whole, int member) const {
    return raw::slice(raw::reshape(whole, {size(), whole.numel() / size()}), 0, member, member + 1);
  }

  static Tensor noise_like(const Tensor& x) {
    const Tensor noise = Tensor::empty(x.shape(), DType::f32, x.device());
    kernels::sample({.spread = 0.02F}, 0, 0, {}, noise);
    return raw::cast(noise, x.dtype());
  }

  void hold(const char* name, const Copies& copies, const Tensor& also_read = {}) const {
    Launch launch(name);
    launch.read(also_read);
    runtime::Stall stall{expected_us(), link().multiprocessors};
    for (const auto& [from, to] : copies) {
      const runtime::Stall::Copy copy{launch.read(from).bytes, launch.write(to).bytes, to.byte_count()};
      if (copy.from != copy.to) stall.copies.push_back(copy);
    }
    launch.submit(runtime::Runtime::of(launch.device()).backend().stall(stall));
  }
};

}  // namespace

std::unique_ptr<Communicator> make_modelled_communicator(int rank, int size, Stream stream, const LinkModel& link) {
  return std::make_unique<ModelledCommunicator>(rank, size, stream, link);
}

}  // namespace quern::dist
