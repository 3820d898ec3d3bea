#include <algorithm>

#include <fmt/ranges.h>

#include <quern/core/shape.h>

namespace quern {

Shape::Shape(std::initializer_list<int64_t> sizes) {
  for (const int64_t size : sizes) push_back(size);
}

int Shape::axis(int dim) const {
  if (dim < -rank_ || dim >= rank_) fail("shape {} has no dimension {}", *this, dim);
  return dim < 0 ? dim + rank_ : dim;
}

void Shape::push_back(int64_t size) {
  require(rank_ < max_rank, "a tensor has at most {} dimensions", max_rank);
  sizes_[rank_++] = size;
}

Shape Shape::with(int dim, int64_t size) const {
  Shape result = *this;
  result[axis(dim)] = size;
  return result;
}

Shape Shape::without(int dim) const {
  const int dropped = axis(dim);
  Shape result;
  for (int d = 0; d < rank_; ++d) {
    if (d != dropped) result.push_back(sizes_[d]);
  }
  return result;
}

Shape Shape::inserted(int dim, int64_t size) const {
  Shape result = *this;
  result.push_back(size);
  int64_t* first = result.sizes_.data();
  std::rotate(first + result.axis(dim), first + rank_, first + result.rank_);
  return result;
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape.begin(), shape.end(), ", ")); }

Shape row_major_strides(const Shape& shape) {
  Shape strides = shape;
  int64_t step = 1;
  for (int d = shape.rank() - 1; d >= 0; --d) {
    strides[d] = step;
    step *= shape[d];
  }
  return strides;
}

bool is_row_major(const Shape& shape, const Shape& strides) {
  int64_t step = 1;
  for (int d = shape.rank() - 1; d >= 0; --d) {
    if (shape[d] != 1 && strides[d] != step) return shape.numel() == 0;
    step *= shape[d];
  }
  return true;
}

int64_t extent_of(const Shape& shape, const Shape& strides) {
  int64_t last = 0;
  for (int d = 0; d < shape.rank(); ++d) last += (shape[d] - 1) * strides[d];
  return last + 1;
}

Shape broadcast(const char* op, const Shape& a, const Shape& b) {
  Shape result = a.rank() >= b.rank() ? a : b;
  for (int d = -1; d >= -std::min(a.rank(), b.rank()); --d) {
    if (a[d] != b[d] && a[d] != 1 && b[d] != 1) {
      fail("{}: shapes {} and {} do not broadcast", op, a, b);
    }
    result[d] = a[d] == 1 ? b[d] : a[d];
  }
  return result;
}

}  // namespace quern
