#include <algorithm>

#include <quern/core/launch.h>
#include <quern/core/raw.h>
#include <quern/core/runtime/callback.h>
#include <quern/core/runtime/runtime.h>
#include <quern/core/scope_exit.h>
#include <quern/core/storage.h>
#include <quern/core/tensor.h>

namespace quern {
namespace {

using runtime::Runtime;

thread_local std::vector<std::weak_ptr<Block>>* watched = nullptr;  ///< see leaves_tensors

int64_t bytes_for(const Shape& shape, DType dtype) {
  int64_t bytes = size_of(dtype);
  for (const int64_t size : shape) {
    require(size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes) && bytes < int64_t{1} << 56,
            "a tensor cannot have shape {}", shape);
  }
  return bytes;
}

std::span<const std::byte> bytes_of(const In& view) { return {view.bytes, static_cast<size_t>(view.byte_count())}; }

/// Reads on a stream of its own, so that it waits for the tensor's writer and not for all that was queued since.
template <class T>
std::vector<T> download(const Tensor& tensor, DType dtype) {
  Runtime& runtime = Runtime::of(tensor.device());
  runtime.refuse_in_capture("reading a tensor's values");
  const StreamScope scope(Stream::named("download", tensor.device()));
  const Tensor dense = raw::contiguous(raw::cast(tensor, dtype));
  Launch launch("download");
  const auto source = bytes_of(launch.read(dense));
  std::vector<T> host(source.size() / sizeof(T));
  if (!host.empty())
    launch.submit_and_wait(runtime.backend().download(source, reinterpret_cast<std::byte*>(host.data())));
  return host;
}

}  // namespace

Tensor::Tensor(std::shared_ptr<Storage> storage, DType dtype, const Shape& shape, const Shape& strides, int64_t offset)
    : storage_(std::move(storage)), shape_(shape), strides_(strides), offset_(offset), dtype_(dtype) {}

Tensor Tensor::empty(const Shape& shape, DType dtype, Device device) {
  auto block = Runtime::of(device).allocate(bytes_for(shape, dtype), Stream::current(device).index());
  if (watched != nullptr) watched->emplace_back(block);
  return {std::make_shared<Storage>(device, std::move(block), 0), dtype, shape, row_major_strides(shape), 0};
}

bool leaves_tensors(const std::function<void()>& work) {
  std::vector<std::weak_ptr<Block>> made;
  const Override watch(watched, &made);
  work();
  return !std::ranges::all_of(made, &std::weak_ptr<Block>::expired);
}

Tensor Tensor::full(const Shape& shape, double value, DType dtype, Device device) {
  Tensor result = empty(shape, dtype, device);
  raw::fill(result, value);
  return result;
}

Tensor Tensor::zeros(const Shape& shape, DType dtype, Device device) { return full(shape, 0, dtype, device); }

Tensor Tensor::from(const std::vector<float>& values, const Shape& shape, Device device) {
  return from_bytes(std::as_bytes(std::span(values)), shape, DType::f32, device);
}

Tensor Tensor::from_ints(const std::vector<int32_t>& values, const Shape& shape, Device device) {
  return from_bytes(std::as_bytes(std::span(values)), shape, DType::i32, device);
}

Tensor Tensor::from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype, Device device) {
  require(std::ssize(bytes) == bytes_for(shape, dtype), "{} values cannot fill a tensor of shape {}",
          std::ssize(bytes) / size_of(dtype), shape);
  Runtime& runtime = Runtime::of(device);
  runtime.refuse_in_capture("making a tensor from host values");
  Tensor result = empty(shape, dtype, device);
  Launch launch("upload");
  const Out target = launch.write(result);
  if (launch.has_work()) launch.submit(runtime.backend().upload(bytes, target.bytes));
  return result;
}

const std::shared_ptr<Storage>& Tensor::storage() const {
  require(storage_ != nullptr, "an absent tensor was used; was it default-constructed, or moved from?");
  return storage_;
}

Device Tensor::device() const { return storage()->device(); }

std::vector<float> Tensor::values() const { return download<float>(*this, DType::f32); }

std::vector<int32_t> Tensor::ints() const { return download<int32_t>(*this, DType::i32); }

std::vector<std::byte> Tensor::bytes() const { return download<std::byte>(*this, dtype_); }

float Tensor::item() const {
  require(*this && numel() == 1, "item: {} is not a single value", *this);
  return values().front();
}

void Tensor::when_ready(std::function<void(std::span<const float>)> callback) const {
  Runtime::of(device()).throw_pending_error();  // a loop may read in no other way
  const Tensor dense = raw::contiguous(raw::cast(*this, DType::f32));
  auto reader = [callback = std::move(callback)](std::span<const std::byte> bytes) {
    const Override inside(runtime::in_callback, true);
    callback({reinterpret_cast<const float*>(bytes.data()), bytes.size() / sizeof(float)});
  };
  Launch launch("when_ready");
  const auto source = bytes_of(launch.read(dense));
  launch.submit(Runtime::of(device()).backend().show(source, std::move(reader)));
}

Tensor Tensor::with_origin(Origin origin) const {
  Tensor result = *this;
  result.origin_ = std::move(origin);
  return result;
}

std::string to_string(const Tensor& tensor) {
  return tensor ? fmt::format("{}{}", tensor.dtype(), tensor.shape()) : "an absent tensor";
}

}  // namespace quern
