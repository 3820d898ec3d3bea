#include <quern/core/graph.h>
#include <quern/core/launch.h>
#include <quern/core/runtime/counting.h>
#include <quern/core/runtime/runtime.h>
#include <quern/core/storage.h>

namespace quern {

using runtime::Runtime;

In Launch::read(const Tensor& tensor) { return as_input(declare(tensor, false)); }

Out Launch::write(const Tensor& tensor) {
  has_output_ = true;
  return declare(tensor, true);
}

Out Launch::declare(const Tensor& tensor, bool write) {
  if (!tensor) return {};
  Storage& storage = *tensor.storage();
  require(device_.value_or(storage.device()) == storage.device(), "{}: {} is on {}, unlike the other tensors", name_,
          tensor, storage.device());
  device_ = storage.device();

  std::byte* begin = storage.data(name_) + tensor.offset() * size_of(tensor.dtype());
  if (tensor.numel() == 0) {
    reads_empty_ |= !write;
  } else {
    for (int d = 0; d < tensor.rank(); ++d) {
      require(!write || tensor.strides()[d] != 0 || tensor.shape()[d] == 1,
              "{}: {} is a broadcast view, and cannot be written", name_, tensor);
    }
    accesses_.push_back({begin, begin + extent_of(tensor.shape(), tensor.strides()) * size_of(tensor.dtype()), write});
    writes_ |= write;
    if (write) storage.note_write(name_);
    if (Graph::capturing()) Graph::note_use(tensor.storage(), write);
  }
  return {begin, tensor.dtype(), tensor.shape(), tensor.strides()};
}

Device Launch::device() const {
  if (!device_) fail("{}: every tensor is absent", name_);
  return *device_;
}

bool Launch::has_work() const {
  require(has_output_, "{} has no Out, so it would never run", name_);
  require(!(writes_ && reads_empty_), "{}: an input has no elements", name_);
  // The counting GPU runs no kernel, so it needs none, and works in a build without CUDA.
  return writes_ && !(device_ == Device::cuda && runtime::gpu_only_counts());
}

void Launch::submit(std::function<void()> work) const {
  Runtime::of(device()).launch(name_, Stream::current(device()).index(), accesses_, std::move(work));
}

void Launch::submit_and_wait(std::function<void()> work) const {
  Runtime& runtime = Runtime::of(device());
  runtime.refuse_in_capture("waiting for the device");
  runtime.synchronize(runtime.launch(name_, Stream::current(device()).index(), accesses_, std::move(work)));
}

void stall(Stream stream, double microseconds) {
  Runtime& runtime = Runtime::of(stream.device());
  runtime.launch("stall", stream.index(), {}, runtime.backend().stall({microseconds}));
}

}  // namespace quern
