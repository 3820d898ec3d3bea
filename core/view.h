#pragma once

#include <cstddef>
#include <type_traits>

#include <quern/core/dtype.h>
#include <quern/core/shape.h>

namespace quern {

/// A tensor as a kernel sees it: an address and a layout, owning nothing.
template <class Byte>
struct View {
  template <class T>
  using Pointer = std::conditional_t<std::is_const_v<Byte>, const T*, T*>;

  Byte* bytes = nullptr;  ///< null for an absent tensor
  DType dtype = DType::f32;
  Shape shape;
  Shape strides;

  explicit constexpr operator bool() const { return bytes != nullptr; }
  template <class T>
  constexpr Pointer<T> data() const {
    return reinterpret_cast<Pointer<T>>(bytes);
  }
  constexpr int64_t numel() const { return shape.numel(); }
  constexpr int64_t byte_count() const { return numel() * size_of(dtype); }

  // An absent view stays absent.

  View slice(int dim, int64_t begin, int64_t end) const {
    return bytes ? View{bytes + begin * strides[dim] * size_of(dtype), dtype, shape.with(dim, end - begin), strides}
                 : *this;
  }
  /// A matrix as a stack of one.
  View stacked() const {
    return bytes && shape.rank() == 2 ? View{bytes, dtype, shape.inserted(0, 1), strides.inserted(0, 0)} : *this;
  }
  View transposed() const {
    const auto swapped = [](const Shape& values) { return values.with(-1, values[-2]).with(-2, values[-1]); };
    return bytes ? View{bytes, dtype, swapped(shape), swapped(strides)} : *this;
  }
};

/// A kernel's signature is its declaration to the door: it reads each In, and may read and write each Out.
using In = View<const std::byte>;
using Out = View<std::byte>;

constexpr In as_input(const Out& view) { return {view.bytes, view.dtype, view.shape, view.strides}; }

}  // namespace quern
