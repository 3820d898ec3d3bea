// A feed-forward layer's nonlinearity, forward and backward, for one patch. The same code runs in a kernel of its own
// and at the end of a matrix product: `product(r, part)` gives a run from wherever the product lies.
#pragma once

#include <quern/core/cuda/products/patch.cuh>
#include <quern/core/kernels/products.h>

namespace quern::cuda {

struct ActivateArguments {
  int64_t width;  ///< of y
  const std::byte* bias;
  const float* weights;
  std::byte* hidden;  ///< null if it has been written, with the bias
  Target y;
};

struct BackwardArguments {
  int64_t width;
  const float* weights;
  const std::byte* hidden;
  Target dhidden;
  Target y;
  float* bias_partials;    ///< [the rows of one warp, hidden's width]
  float* weight_partials;  ///< [strips across, all rows]
  int64_t all_rows;
};

template <class U, class Runs>
QUERN_DEVICE U::Parts element_of(const Runs& runs, int i) {
  typename U::Parts parts;
#pragma unroll
  for (int part = 0; part < U::parts; ++part) parts[part] = runs[part][i];
  return parts;
}

template <class U, class R, class Code>
struct Activate : ActivateArguments {
  using Access = R;
  using T = R::Element;
  static constexpr int parts = U::parts;  ///< of the product

  QUERN_DEVICE void prefetch_row(int64_t /*row*/, int64_t /*column*/) const {}

  template <class Product>
  QUERN_DEVICE void operator()(const Patch& patch, Product product) const {
    std::array<std::array<typename R::Run, parts>, Patch::size> x;
    std::array<typename R::Run, parts> biases;
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      biases[part] = R::read(reinterpret_cast<const T*>(bias) + part * width + patch.column,
                             U::parts == 1 && bias ? patch.columns : 0);
#pragma unroll
      for (int r = 0; r < Patch::size; ++r) x[r][part] = product(r, part);
    }
    const Values factors = row_values(U::parts == 2 ? weights : nullptr, patch, 1);
    PatchWriter<R, Code> writer(y, patch);
#pragma unroll
    for (int r = 0; r < Patch::size; ++r) {
#pragma unroll
      for (int part = 0; part < parts; ++part) {
        typename R::Run& run = x[r][part];
        if (U::parts == 1) run = R::add(run, biases[part]);
        if (hidden)
          R::write(reinterpret_cast<T*>(hidden) + ((patch.row + r) * parts + part) * width + patch.column,
                   patch.count(r), run);
      }
      Values values;
#pragma unroll
      for (int i = 0; i < Patch::size; ++i) values[i] = factors[r] * U::value(element_of<U>(x[r], i));
      writer.put(r, values);
    }
    writer.finish();
  }
};

template <class U, class R, class Code, class GradientCode>
struct ActivateBackward : BackwardArguments {
  using Access = R;
  using T = R::Element;
  static constexpr int parts = 1;

  QUERN_DEVICE const T* hidden_at(int64_t row, int part, int64_t column) const {
    return reinterpret_cast<const T*>(hidden) + (row * U::parts + part) * width + column;
  }

  QUERN_DEVICE void prefetch_row(int64_t row, int64_t column) const {
    for (int part = 0; part < U::parts; ++part) prefetch(hidden_at(row, part, column));
  }

  template <class Product>
  QUERN_DEVICE void operator()(const Patch& patch, Product product) const {
    std::array<std::array<typename R::Run, U::parts>, Patch::size> x;
#pragma unroll
    for (int r = 0; r < Patch::size; ++r) {
#pragma unroll
      for (int part = 0; part < U::parts; ++part)
        x[r][part] = R::read(hidden_at(patch.row + r, part, patch.column), patch.count(r));
    }
    const Values factors = row_values(U::parts == 2 ? weights : nullptr, patch, 1);
    PatchWriter<R, Code> value_writer(y, patch);
    std::array<PatchWriter<R, GradientCode>, 2> writers{{{dhidden, patch}, {dhidden, patch, width}}};
    Values column_sums{};
    Values row_sums{};
#pragma unroll
    for (int r = 0; r < Patch::size; ++r) {
      const typename R::Run dy = product(r, 0);
      Values values;
      std::array<Values, U::parts> gradients;
#pragma unroll
      for (int i = 0; i < Patch::size; ++i) {
        const float value = U::value(element_of<U>(x[r], i));
        const typename U::Parts slopes = U::slopes(element_of<U>(x[r], i));
        values[i] = factors[r] * value;
#pragma unroll
        for (int part = 0; part < U::parts; ++part) gradients[part][i] = factors[r] * dy[i] * slopes[part];
        if constexpr (U::parts == 1) {
          column_sums[i] += gradients[0][i];
        } else {
          row_sums[r] += dy[i] * value;
        }
      }
      value_writer.put(r, values);
#pragma unroll
      for (int part = 0; part < U::parts; ++part) writers[part].put(r, gradients[part]);
    }
    value_writer.finish();
#pragma unroll
    for (int part = 0; part < U::parts; ++part) writers[part].finish();
    if (U::parts == 1 && bias_partials) store_bias_partials(patch, column_sums);
    if (U::parts == 2 && weight_partials) store_row_sums(weight_partials, all_rows, patch, row_sums);
  }

 private:
  QUERN_DEVICE void store_bias_partials(const Patch& patch, Values sums) const {
    sum_lanes(sums, Patch::across, warp_size);
    const int count = patch.row % Patch::warp_rows == 0 ? patch.count(0) : 0;
    store(bias_partials + patch.row / Patch::warp_rows * width + patch.column, count, Runs<float, false>::round(sums));
  }
};

}  // namespace quern::cuda
