#include <algorithm>
#include <span>

#include <quern/core/cpu/floats.h>
#include <quern/core/cpu/parallel.h>
#include <quern/core/kernels/index.h>

namespace quern::cpu {
namespace {

std::span<const int32_t> checked(const char* kernel, const In& indices, int64_t size) {
  const std::span values(indices.data<int32_t>(), indices.numel());
  for (const int32_t index : values) {
    require(index >= 0 && index < size, "{}: index {} is out of range for size {}", kernel, index, size);
  }
  return values;
}

}  // namespace

void take_rows(In table, In ids, Out y) {
  const auto rows = checked("take_rows", ids, table.shape[0]);
  const int64_t width = table.numel() / table.shape[0];
  const int64_t bytes = width * size_of(table.dtype);
  parallel_for(std::ssize(rows), width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) std::copy_n(table.bytes + rows[i] * bytes, bytes, y.bytes + i * bytes);
  });
}

void add_rows(In x, In ids, Out table) {
  const auto rows = checked("add_rows", ids, table.shape[0]);
  const FloatInput input(x);
  const int64_t width = table.numel() / table.shape[0];
  // Ids may repeat, so threads take strips of columns.
  constexpr int64_t strip = 256;
  parallel_for(width, std::min(std::ssize(rows), chunk_cost / strip), [&](int64_t begin, int64_t end) {
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      add_to(table.data<float>() + rows[i] * width + begin, input.at(i * width + begin), end - begin);
    }
  });
}

void gather(In x, In index, Out y) {
  const int64_t width = x.shape[-1];
  const auto columns = checked("gather", index, width);
  const int64_t count = index.shape[-1];
  const int64_t bytes = size_of(x.dtype);
  parallel_for(std::ssize(columns), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      std::copy_n(x.bytes + (i / count * width + columns[i]) * bytes, bytes, y.bytes + i * bytes);
    }
  });
}

void scatter_add(In x, In index, Out y) {
  const int64_t width = y.shape[-1];
  const auto columns = checked("scatter_add", index, width);
  const FloatInput input(x);
  const int64_t count = index.shape[-1];
  parallel_for(index.numel() / count, count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * count; i < end * count; ++i)
      y.data<float>()[i / count * width + columns[i]] += *input.at(i);
  });
}

}  // namespace quern::cpu
