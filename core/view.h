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
};

/// A kernel's signature is its declaration to the door: it reads each In, and may read and write each Out.
using In = View<const std::byte>;
using Out = View<std::byte>;

constexpr In as_input(const Out& view) { return {view.bytes, view.dtype, view.shape, view.strides}; }

}  // namespace quern
