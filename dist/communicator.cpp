#include <quern/core/raw.h>
#include <quern/dist/communicator.h>

namespace quern::dist {
namespace {

void check_tensor(const char* op, const Tensor& x, Device device) {
  require(x.is_contiguous() && x.device() == device, "{}: {} must be contiguous and on {}", op, x, device);
}

void check_reducible(const char* op, const Tensor& x) {
  require(x.dtype() != DType::bf16, "{}: sums are made in f32 or i32, not {}", op, x);
}

}  // namespace

void Communicator::check_parts(const char* op, const Tensor& part, const Tensor& whole) const {
  check_tensor(op, part, stream_.device());
  check_tensor(op, whole, stream_.device());
  require(part.dtype() == whole.dtype() && part.numel() * size_ == whole.numel(), "{}: {} is not {} parts like {}", op,
          whole, size_, part);
}

void Communicator::all_gather(const Tensor& part, const Tensor& whole) {
  check_parts("all_gather", part, whole);
  const StreamScope scope(stream_);
  launch_all_gather(part, whole);
}

void Communicator::reduce_scatter(const Tensor& whole, const Tensor& part) {
  check_parts("reduce_scatter", part, whole);
  check_reducible("reduce_scatter", whole);
  const StreamScope scope(stream_);
  launch_reduce_scatter(whole, part);
}

void Communicator::all_reduce(const Tensor& x, Reduction reduction) {
  check_tensor("all_reduce", x, stream_.device());
  check_reducible("all_reduce", x);
  if (size_ == 1) return;
  const StreamScope scope(stream_);
  launch_all_reduce(x, reduction);
}

void Communicator::exchange(const std::vector<Message>& sends, const std::vector<Message>& receives, const char* name) {
  for (const auto* messages : {&sends, &receives}) {
    for (const auto& [tensor, peer] : *messages) {
      check_tensor(name, tensor, stream_.device());
      require(peer >= 0 && peer < size_, "{}: there is no rank {} in a group of {}", name, peer, size_);
    }
  }
  if (sends.empty() && receives.empty()) return;
  const StreamScope scope(stream_);
  launch_exchange(name, sends, receives);
}

Tensors Communicator::all_to_all(const Tensors& outgoing) {
  Tensors incoming;
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (const Tensor& x : outgoing) {
    require(x.size(0) % size_ == 0, "all_to_all: {} cannot be cut into {} parts", x, size_);
    const Tensor& y = incoming.emplace_back(raw::empty_like(x));
    const int64_t rows = x.size(0) / size_;
    for (int peer = 0; peer < size_; ++peer) {
      sends.push_back({raw::slice(x, 0, peer * rows, (peer + 1) * rows), peer});
      receives.push_back({raw::slice(y, 0, peer * rows, (peer + 1) * rows), peer});
    }
  }
  exchange(sends, receives, "all_to_all");
  return incoming;
}

}  // namespace quern::dist
