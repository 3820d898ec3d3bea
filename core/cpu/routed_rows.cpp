#include <algorithm>
#include <vector>

#include <quern/core/cpu/floats.h>
#include <quern/core/cpu/parallel.h>
#include <quern/core/kernels/routed_rows.h>

namespace quern::cpu {

void spread_rows(In x, In places, Out rows) {
  const int64_t k = places.shape[1];
  const int64_t bytes = x.shape[1] * size_of(x.dtype);
  parallel_for(places.numel(), x.shape[1], [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t place = places.data<int32_t>()[i];
      if (place >= 0) std::copy_n(x.bytes + i / k * bytes, bytes, rows.bytes + place * bytes);
    }
  });
}

void clear_padding(In sources, Out rows) {
  const int64_t bytes = rows.shape[1] * size_of(rows.dtype);
  for (int64_t row = 0; row < rows.shape[0]; ++row) {
    if (sources.data<int32_t>()[row] < 0) std::fill_n(rows.bytes + row * bytes, bytes, std::byte{0});
  }
}

void collect_rows(In rows, In places, In addend, Out x) {
  const FloatInput input(rows);
  const FloatInput addends(addend);
  const FloatOutput output(x);
  const int64_t k = places.shape[1];
  const int64_t width = x.shape[1];
  parallel_for(x.shape[0], k * width, [&](int64_t begin, int64_t end) {
    std::vector<float> total;
    for (int64_t token = begin; token < end; ++token) {
      total.assign(width, 0);
      for (const int64_t place : std::span(places.data<int32_t>() + token * k, k)) {
        if (place >= 0) add_to(total.data(), input.at(place * width), width);
      }
      if (addends) add_to(total.data(), addends.at(token * width), width);
      std::ranges::copy(total, output.at(token * width));
    }
  });
  output.store();
}

}  // namespace quern::cpu
