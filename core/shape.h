#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>

#include <quern/core/error.h>

namespace quern {

/// Sizes, or strides counted in elements. Stored inline, so that a kernel can take one by value.
class Shape {
 public:
  static constexpr int max_rank = 6;

  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes);

  constexpr int rank() const { return rank_; }
  /// A negative `dim` counts from the end. Unchecked: pass a user's dimension through `axis` first.
  constexpr int64_t operator[](int dim) const { return sizes_[dim < 0 ? dim + rank_ : dim]; }
  constexpr int64_t& operator[](int dim) { return sizes_[dim < 0 ? dim + rank_ : dim]; }
  constexpr const int64_t* begin() const { return sizes_.data(); }
  constexpr const int64_t* end() const { return sizes_.data() + rank_; }
  constexpr int64_t numel() const {
    int64_t count = 1;
    for (const int64_t size : *this) count *= size;
    return count;
  }

  /// `dim` counted from the front, or an error if there is no such dimension.
  int axis(int dim) const;
  void push_back(int64_t size);
  Shape with(int dim, int64_t size) const;
  Shape without(int dim) const;
  Shape inserted(int dim, int64_t size) const;

  bool operator==(const Shape&) const = default;

 private:
  std::array<int64_t, max_rank> sizes_{};
  int rank_ = 0;
};

std::string to_string(const Shape& shape);
Shape row_major_strides(const Shape& shape);
bool is_row_major(const Shape& shape, const Shape& strides);
/// From the first element to the last, of which there must be one.
int64_t extent_of(const Shape& shape, const Shape& strides);
/// The shape to which both broadcast, by NumPy's rule. `op` is for the error message.
Shape broadcast(const char* op, const Shape& a, const Shape& b);

}  // namespace quern

template <>
struct fmt::formatter<quern::Shape> : quern::FormatsAsString {};
