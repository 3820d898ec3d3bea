#include <algorithm>
#include <optional>

#include <quern/core/kernels/elementwise.h>
#include <quern/core/kernels/routing.h>
#include <quern/core/raw.h>
#include <quern/core/storage.h>

namespace quern::raw {
namespace {

Tensor restride(const Tensor& x, const Shape& shape, const Shape& strides, int64_t skip = 0) {
  return {x.storage(), x.dtype(), shape, strides, x.offset() + skip};
}

Shape with_free_size(const Tensor& x, Shape shape) {
  if (std::ranges::count(shape, -1) == 1 && shape.numel() < 0) {
    const auto dim = static_cast<int>(std::ranges::find(shape, -1) - shape.begin());
    if (x.numel() % shape.numel() == 0) shape[dim] = x.numel() / -shape.numel();
  }
  const bool fits = shape.numel() == x.numel() && std::ranges::none_of(shape, [](int64_t size) { return size < 0; });
  require(fits, "reshape: {} cannot take shape {}", x, shape);
  return shape;
}

/// Each new dimension must lie within one run of old ones that are evenly spaced in memory.
std::optional<Shape> view_strides(const Tensor& x, const Shape& shape) {
  Shape strides = row_major_strides(shape);
  if (x.is_contiguous()) return strides;
  int old = x.rank() - 1;
  int64_t left = 1;  // elements of the current run that no new dimension has taken
  int64_t step = 1;
  for (int d = shape.rank() - 1; d >= 0; --d) {
    for (; left % shape[d] != 0; left *= x.shape()[old--]) {
      if (left == 1) step = x.strides()[old];
      if (x.shape()[old] != 1 && x.strides()[old] != step * left) return std::nullopt;
    }
    strides[d] = step;
    step *= shape[d];
    left /= shape[d];
  }
  return strides;
}

std::byte* address(const Tensor& x, const char* op = "join") {
  return x.storage()->data(op) + x.offset() * size_of(x.dtype());
}

/// Has a storage of its own, which stays where `first`'s is now.
Tensor view_from(const Tensor& first, const Shape& shape, const Shape& strides) {
  auto storage = std::make_shared<Storage>(first.device(), "");
  storage->bind(first);
  return {std::move(storage), first.dtype(), shape, strides, 0};
}

/// The elementwise kernels would take FP8 for a wider type, and run past its end.
void refuse_fp8(const char* op, const auto&... tensors) {
  (require(!is_fp8(tensors.dtype()), "{}: {} is FP8, which only matrix products read and write", op, tensors), ...);
}

/// One past its last element.
std::byte* end_of(const char* op, const Tensor& x) {
  return address(x, op) + extent_of(x.shape(), x.strides()) * size_of(x.dtype());
}

/// `x` in the shape of `target`, and a copy if writing one element of that might change another of x.
Tensor source_for(const char* op, const Tensor& target, const Tensor& x) {
  require(broadcast(op, x.shape(), target.shape()) == target.shape(), "{}: {} does not broadcast to {}", op, x, target);
  Tensor source = expand(x, target.shape());
  if (source.numel() == 0 || x.storage()->block() != target.storage()->block()) return source;
  const bool in_place = address(x, op) == address(target, op) && source.strides() == target.strides();
  const bool overlaps = address(x, op) < end_of(op, target) && address(target, op) < end_of(op, x);
  return overlaps && !in_place ? expand(clone(x), target.shape()) : source;
}

bool follows(const Tensor& a, const Tensor& b) {
  return a.storage()->is_bound() && a.storage()->block() == b.storage()->block() && a.dtype() == b.dtype() &&
         a.is_contiguous() && b.is_contiguous() && a.shape().without(0) == b.shape().without(0) &&
         address(a) + a.byte_count() == address(b);
}

}  // namespace

Tensor reshape(const Tensor& x, const Shape& shape) {
  const Shape target = with_free_size(x, shape);
  if (const auto strides = view_strides(x, target)) return restride(x, target, *strides);
  return restride(clone(x), target, row_major_strides(target));
}

Tensor as_rows(const Tensor& x) { return reshape(x, {x.shape().without(-1).numel(), x.size(-1)}); }

Tensor dense_rows(const Tensor& x) { return as_rows(contiguous(x)); }

Tensor slice(const Tensor& x, int dim, int64_t begin, int64_t end) {
  require(0 <= begin && begin <= end && end <= x.size(dim), "slice: [{}, {}) is outside dimension {} of {}", begin, end,
          dim, x);
  return restride(x, x.shape().with(dim, end - begin), x.strides(), begin == end ? 0 : begin * x.strides()[dim]);
}

Tensor permute(const Tensor& x, const Shape& order) {
  Shape shape;
  Shape strides;
  for (int d = 0; d < x.rank(); ++d) {
    require(order.rank() == x.rank() && std::ranges::count(order, d) == 1,
            "permute: {} is no order of the dimensions of {}", order, x);
  }
  for (const int64_t d : order) {
    shape.push_back(x.size(static_cast<int>(d)));
    strides.push_back(x.strides()[static_cast<int>(d)]);
  }
  return restride(x, shape, strides);
}

Tensor transpose(const Tensor& x, int a, int b) {
  const auto swapped = [&](Shape values) {
    std::swap(values[x.shape().axis(a)], values[x.shape().axis(b)]);
    return values;
  };
  return restride(x, swapped(x.shape()), swapped(x.strides()));
}

Tensor expand(const Tensor& x, const Shape& shape) {
  require(
      broadcast("expand", x.shape(), shape) == shape && std::ranges::all_of(shape, [](int64_t n) { return n >= 0; }),
      "expand: {} does not broadcast to {}", x, shape);
  Shape strides = shape;
  for (int d = -1; d >= -shape.rank(); --d)
    strides[d] = d >= -x.rank() && x.shape()[d] == shape[d] ? x.strides()[d] : 0;
  return restride(x, shape, strides);
}

Tensor join(std::span<const Tensor> parts) {
  if (parts.empty() || !std::ranges::all_of(parts, [](const Tensor& part) { return static_cast<bool>(part); }))
    return {};
  const Tensor& first = parts.front();
  if (parts.size() == 1) return first.with_origin({});
  int64_t rows = first.size(0);
  for (size_t i = 1; i < parts.size(); ++i) {
    if (!follows(parts[i - 1], parts[i])) return {};
    rows += parts[i].size(0);
  }
  const Shape shape = first.shape().with(0, rows);
  return view_from(first, shape, row_major_strides(shape));
}

Tensor join_spaced(std::span<const Tensor> parts) {
  const auto is_like_first = [&](const Tensor& part) {
    return part && part.storage()->is_bound() && part.storage()->block() == parts[0].storage()->block() &&
           part.is_contiguous() && part.dtype() == parts[0].dtype() && part.shape() == parts[0].shape();
  };
  if (parts.empty() || !std::ranges::all_of(parts, is_like_first)) return {};
  const Tensor& first = parts.front();
  const int64_t bytes = size_of(first.dtype());
  const int64_t step = parts.size() > 1 ? (address(parts[1]) - address(first)) / bytes : first.numel();
  for (size_t i = 1; i < parts.size(); ++i) {
    if (step < first.numel() || address(parts[i]) - address(parts[i - 1]) != step * bytes) return {};
  }
  return view_from(first, first.shape().inserted(0, std::ssize(parts)),
                   row_major_strides(first.shape()).inserted(0, step));
}

void copy(const Tensor& from, const Tensor& to) {
  refuse_fp8("copy", from, to);
  kernels::copy(source_for("copy", to, from), to);
}

void fill(const Tensor& x, double value) {
  refuse_fp8("fill", x);
  require(x.dtype() != DType::i32 || (value >= INT32_MIN && value <= INT32_MAX), "fill: {} cannot hold {}", x, value);
  kernels::fill(value, x);
}

void add_to(const Tensor& total, const Tensor& x) {
  refuse_fp8("add_to", total, x);
  const Tensor source = source_for("add_to", total, x);
  if (total.dtype() != DType::i32) return kernels::binary(fn::Add{}, total, source, total);
  // The elementwise kernels compute in f32, which cannot count past 2^24.
  require(x.dtype() == DType::i32, "add_to: {} cannot be added exactly to {}", x, total);
  const Tensor dense = contiguous(total);
  kernels::add_counts.as("add_to")(contiguous(source), dense);
  if (!total.is_contiguous()) copy(dense, total);
}

Tensor empty_like(const Tensor& x) { return Tensor::empty(x.shape(), x.dtype(), x.device()); }

Tensor clone(const Tensor& x) {
  Tensor result = empty_like(x);
  copy(x, result);
  return result;
}

Tensor contiguous(const Tensor& x) {
  return x.is_contiguous() ? restride(x, x.shape(), row_major_strides(x.shape())) : clone(x);
}

Tensor cast(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x.with_origin({});
  Tensor result = Tensor::empty(x.shape(), dtype, x.device());
  copy(x, result);
  return result;
}

Tensor move_to(const Tensor& x, Device device) {
  return x.device() == device ? x.with_origin({}) : Tensor::from_bytes(x.bytes(), x.shape(), x.dtype(), device);
}

size_t hash(const Tensor& x) {
  const std::vector<std::byte> bytes = x.bytes();
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

}  // namespace quern::raw
