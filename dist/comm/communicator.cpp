#include <algorithm>
#include <ranges>

#include <quern/autograd/pass.h>
#include <quern/core/raw.h>
#include <quern/core/runtime/runtime.h>
#include <quern/dist/comm/communicator.h>

namespace quern::dist {
namespace {

void check_tensor(const char* op, const Tensor& x, Device device) {
  require(x.is_contiguous() && x.device() == device, "{}: {} must be contiguous and on {}", op, x, device);
}

void check_reducible(const char* op, const Tensor& x) {
  require(x.dtype() != DType::bf16, "{}: sums are made in f32 or i32, not {}", op, x);
}

int64_t remote_bytes(const std::vector<Message>& messages, int rank) {
  int64_t bytes = 0;
  for (const auto& [tensor, peer] : messages) bytes += peer != rank ? tensor.byte_count() : 0;
  return bytes;
}

}  // namespace

std::string current_place() {
  const std::string_view module = current_pass().frames.back().path;
  return module.empty() ? "at the root" : fmt::format("in module {}", module);
}

void Communicator::issue(const char* op, const Tensors& tensors, int64_t bytes, const std::function<void()>& launch) {
  if (check_) {
    Statement statement{fmt::format("starts {} {}", op, current_place())};
    for (const Tensor& x : tensors) statement.details.push_back(fmt::format("{} with {}", statement.call, x));
    check_(std::move(statement));
  }
  const StreamScope scope(stream_);
  expected_us_ = link_.latency_us + 1e6 * static_cast<double>(bytes) / link_.bytes_per_second;
  launch();
  runtime::Runtime::of(stream_.device()).expect_hold(stream_.index(), link_.multiprocessors, expected_us_);
}

void Communicator::check_parts(const char* op, const Tensor& part, const Tensor& whole) const {
  check_tensor(op, part, stream_.device());
  check_tensor(op, whole, stream_.device());
  require(part.dtype() == whole.dtype() && part.numel() * size_ == whole.numel(), "{}: {} is not {} parts like {}", op,
          whole, size_, part);
}

void Communicator::all_gather(const Tensor& part, const Tensor& whole) {
  check_parts("all_gather", part, whole);
  issue("all_gather", {part}, (size_ - 1) * part.byte_count(), [&] { launch_all_gather(part, whole); });
}

void Communicator::reduce_scatter(const Tensor& whole, const Tensor& part) {
  check_parts("reduce_scatter", part, whole);
  check_reducible("reduce_scatter", whole);
  issue("reduce_scatter", {whole}, (size_ - 1) * part.byte_count(), [&] { launch_reduce_scatter(whole, part); });
}

void Communicator::all_reduce(const Tensor& x, Reduction reduction) {
  check_tensor("all_reduce", x, stream_.device());
  check_reducible("all_reduce", x);
  if (size_ == 1) return;
  issue("all_reduce", {x}, 2 * x.byte_count() * (size_ - 1) / size_, [&] { launch_all_reduce(x, reduction); });
}

void Communicator::exchange(const std::vector<Message>& sends, const std::vector<Message>& receives, const char* name) {
  for (const auto* messages : {&sends, &receives}) {
    for (const auto& [tensor, peer] : *messages) {
      check_tensor(name, tensor, stream_.device());
      require(peer >= 0 && peer < size_, "{}: there is no rank {} in a group of {}", name, peer, size_);
    }
  }
  if (sends.empty() && receives.empty()) return;
  const auto sent = sends | std::views::transform(&Message::tensor) | std::ranges::to<Tensors>();
  issue(name, sent, std::max(remote_bytes(sends, rank_), remote_bytes(receives, rank_)),
        [&] { launch_exchange(name, sends, receives); });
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
