#include <numeric>
#include <ranges>

#include <quern/autograd/function.h>
#include <quern/autograd/ops.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

Tensors raw_split(const Tensor& x, int dim, const std::vector<int64_t>& sizes) {
  Tensors parts;
  int64_t begin = 0;
  for (const int64_t size : sizes) {
    parts.push_back(raw::slice(x, dim, begin, begin + size));
    begin += size;
  }
  return parts;
}

void require_room(const char* op, const Tensor& x, int dim) {
  require(x && x.rank() < Shape::max_rank && dim >= -x.rank() - 1 && dim <= x.rank(),
          "{}: {} cannot get a new dimension at {}", op, x, dim);
}

}  // namespace

Tensor reshape(const Tensor& x, const Shape& shape) {
  require_present("reshape", x);
  return record("reshape", {x}, raw::reshape(x, shape),
                [original = x.shape()](const Tensor& dy, Slots dx) { dx[0]->add(raw::reshape(dy, original)); });
}

Tensor unsqueeze(const Tensor& x, int dim) {
  require_room("unsqueeze", x, dim);
  return reshape(x, x.shape().inserted(dim, 1));
}

Tensor squeeze(const Tensor& x, int dim) {
  require_dimension("squeeze", x, dim);
  require(x.size(dim) == 1, "squeeze: dimension {} of {} is not of size 1", dim, x);
  return reshape(x, x.shape().without(dim));
}

Tensor transpose(const Tensor& x, int a, int b) {
  for (const int dim : {a, b}) require_dimension("transpose", x, dim);
  return record("transpose", {x}, raw::transpose(x, a, b),
                [a, b](const Tensor& dy, Slots dx) { dx[0]->add(raw::transpose(dy, a, b)); });
}

Tensor permute(const Tensor& x, const Shape& order) {
  require_present("permute", x);
  return record("permute", {x}, raw::permute(x, order), [order](const Tensor& dy, Slots dx) {
    Shape inverse = order;
    for (int d = 0; d < order.rank(); ++d) inverse[static_cast<int>(order[d])] = d;
    dx[0]->add(raw::permute(dy, inverse));
  });
}

Tensor expand(const Tensor& x, const Shape& shape) {
  require_present("expand", x);
  return record("expand", {x}, raw::expand(x, shape),
                [original = x.shape()](const Tensor& dy, Slots dx) { dx[0]->add(sum_to(dy, original)); });
}

Tensor slice(const Tensor& x, int dim, int64_t begin, int64_t end) {
  require_dimension("slice", x, dim);
  return record("slice", {x}, raw::slice(x, dim, begin, end), [dim, begin, end](const Tensor& dy, Slots dx) {
    dx[0]->scatter([&](const Tensor& total) { raw::add_to(raw::slice(total, dim, begin, end), dy); });
  });
}

Tensors split(const Tensor& x, int dim, const std::vector<int64_t>& sizes) {
  require_dimension("split", x, dim);
  const int64_t total = std::reduce(sizes.begin(), sizes.end());
  require(total == x.size(dim), "split: the sizes add up to {}, unlike dimension {} of {}", total, dim, x);
  auto join = [dim, sizes, shape = x.shape(), dtype = x.dtype(), device = x.device()](const Tensors& dy, Slots dx) {
    const Tensor gradient = Tensor::empty(shape, dtype, device);
    for (const auto& [given, part] : std::views::zip(dy, raw_split(gradient, dim, sizes))) {
      if (given) {
        raw::copy(given, part);
      } else {
        raw::fill(part, 0);
      }
    }
    dx[0]->add(gradient);
  };
  return record("split", {x}, raw_split(x, dim, sizes), join);
}

Tensor concat(const Tensors& parts, int dim) {
  require(!parts.empty(), "concat: there is nothing to join");
  const Tensor& first = parts.front();
  require_dimension("concat", first, dim);
  require_same_device("concat", first, parts);
  std::vector<int64_t> sizes;
  for (const Tensor& part : parts) {
    require(part.rank() == first.rank() && part.shape().without(dim) == first.shape().without(dim) &&
                part.dtype() == first.dtype(),
            "concat: {} and {} may differ only in dimension {}", first, part, dim);
    sizes.push_back(part.size(dim));
  }
  const Tensor y =
      Tensor::empty(first.shape().with(dim, std::reduce(sizes.begin(), sizes.end())), first.dtype(), first.device());
  for (const auto& [part, place] : std::views::zip(parts, raw_split(y, dim, sizes))) raw::copy(part, place);
  return record("concat", parts, y, [dim, sizes](const Tensor& dy, Slots dx) {
    const Tensors gradients = raw_split(dy, dim, sizes);
    for (size_t i = 0; i < dx.size(); ++i) {
      if (dx[i]) dx[i]->add(gradients[i]);
    }
  });
}

Tensor stack(const Tensors& parts, int dim) {
  require(!parts.empty(), "stack: there is nothing to join");
  Tensors widened;
  for (const Tensor& part : parts) {
    require_room("stack", part, dim);
    require(part.shape() == parts[0].shape() && part.dtype() == parts[0].dtype(), "stack: {} and {} differ", parts[0],
            part);
    require_same_device("stack", parts[0], {part});
    widened.push_back(unsqueeze(part, dim));
  }
  return concat(widened, dim);
}

}  // namespace quern
