// Walks tensors of one shape and any strides as runs along their innermost dimension.
#pragma once

#include <functional>
#include <initializer_list>
#include <span>

#include <quern/core/view.h>

namespace quern::cpu {

/// Evenly spaced elements.
template <class Byte>
struct Run {
  Byte* bytes = nullptr;
  DType dtype = DType::f32;
  int64_t stride = 1;

  bool is_plain() const { return dtype == DType::f32 && stride == 1; }
};
using InRun = Run<const std::byte>;
using OutRun = Run<std::byte>;

constexpr int64_t max_run = 1024;
constexpr int max_inputs = 3;

/// Calls `body(inputs, output, count)`, in parallel, on runs of at most `max_run` elements that cover `output`.
void for_each_run(std::initializer_list<In> inputs, const Out& output,
                  const std::function<void(std::span<const InRun>, const OutRun&, int64_t)>& body);

void convert(const InRun& from, const OutRun& to, int64_t count);

}  // namespace quern::cpu
