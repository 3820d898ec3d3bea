// The one elementwise kernel. It broadcasts, follows strides and converts dtypes as it loads and stores, so no operand
// is ever expanded, made contiguous or cast in memory.
#pragma once

#include <utility>

#include <quern/core/cuda/pack.cuh>

namespace quern::cuda {

/// The operands' dimensions, innermost first, with neighbours merged wherever every operand allows it.
template <size_t arity>
struct MapLayout {
  struct Operand {
    std::byte* bytes;
    DType dtype;
    std::array<int64_t, Shape::max_rank> strides;
  };

  std::array<Operand, arity + 1> operands{};  ///< the output is last
  std::array<int64_t, Shape::max_rank> sizes{};
  int rank = 0;

  explicit MapLayout(const std::array<In, arity + 1>& views) {
    for (size_t k = 0; k <= arity; ++k) operands[k] = {const_cast<std::byte*>(views[k].bytes), views[k].dtype, {}};
    const Shape& shape = views.back().shape;
    for (int dim = shape.rank() - 1; dim >= 0; --dim) {
      if (shape[dim] == 1) continue;
      bool merges = rank > 0;
      for (size_t k = 0; merges && k <= arity; ++k) {
        merges = views[k].strides[dim] == operands[k].strides[rank - 1] * sizes[rank - 1];
      }
      if (merges) {
        sizes[rank - 1] *= shape[dim];
      } else {
        for (size_t k = 0; k <= arity; ++k) operands[k].strides[rank] = views[k].strides[dim];
        sizes[rank++] = shape[dim];
      }
    }
    if (rank == 0) sizes[rank++] = 1;
  }

  /// Finds a pack in every operand, and returns the elements from there to the end of its row.
  QUERN_DEVICE int64_t locate(uint64_t pack, int n, std::array<int64_t, arity + 1>& offsets) const {
    const uint64_t row_packs = (static_cast<uint64_t>(sizes[0]) + n - 1) / n;
    uint64_t row = rank > 1 ? pack / row_packs : 0;
    const auto column = static_cast<int64_t>(pack - row * row_packs) * n;
    for (size_t k = 0; k <= arity; ++k) offsets[k] = column * operands[k].strides[0];
#pragma unroll 1
    for (int dim = 1; dim < rank; ++dim) {
      const uint64_t outer = dim + 1 < rank ? row / sizes[dim] : 0;
      const auto index = static_cast<int64_t>(row - outer * sizes[dim]);
      for (size_t k = 0; k <= arity; ++k) offsets[k] += index * operands[k].strides[dim];
      row = outer;
    }
    return sizes[0] - column;
  }
};

/// A pack whose dtype is known only at run time.
template <int n>
struct AnyPack {
  Pack<float, n> bits;

  template <class Operand>
  QUERN_DEVICE void load_from(const Operand& x, int64_t offset, int64_t count) {
    if (x.dtype == DType::bf16) {
      const auto pack = load<BFloat16, n>(reinterpret_cast<const BFloat16*>(x.bytes) + offset, count, 0, x.strides[0]);
      bits = {};
      for (int w = 0; w < n / 2; ++w) bits.words[w] = pack.words[w];
    } else {
      bits = load<float, n>(reinterpret_cast<const float*>(x.bytes) + offset, count, 0, x.strides[0]);
    }
  }

  template <class T>
  QUERN_DEVICE Pack<float, n> read_as() const {
    Pack<T, n> pack;
    for (int w = 0; w < Pack<T, n>::word_count; ++w) pack.words[w] = bits.words[w];
    return make_pack<float, n>([&](int i) { return pack[i]; });
  }

  QUERN_DEVICE Pack<float, n> widen(DType dtype) const {
    if (dtype == DType::bf16) return read_as<BFloat16>();
    return dtype == DType::f32 ? bits : read_as<int32_t>();
  }
};

constexpr int map_packs_per_thread = 2;

/// T has the size of the output's elements, so that a pack of them is 16 bytes.
template <class T, class F, size_t... k>
__global__ void __launch_bounds__(block_size)
    map_kernel(F function, const __grid_constant__ MapLayout<sizeof...(k)> layout, int64_t packs) {
  constexpr int n = pack_size<T>;
  constexpr size_t arity = sizeof...(k);
  struct Item {
    std::array<AnyPack<n>, arity> inputs;
    T* output;
    int64_t count;
  };
  const auto& y = layout.operands[arity];

  std::array<Item, map_packs_per_thread> items;
#pragma unroll
  for (int u = 0; u < map_packs_per_thread; ++u) {
    const int64_t pack = (int64_t{blockIdx.x} * map_packs_per_thread + u) * block_size + threadIdx.x;
    std::array<int64_t, arity + 1> offsets;
    const int64_t count = layout.locate(pack, n, offsets);
    items[u].count = pack < packs ? count : 0;
    items[u].output = reinterpret_cast<T*>(y.bytes) + offsets[arity];
    (items[u].inputs[k].load_from(layout.operands[k], offsets[k], items[u].count), ...);
  }
#pragma unroll
  for (const Item& item : items) {
    [[maybe_unused]] const std::array<Pack<float, n>, arity> x{item.inputs[k].widen(layout.operands[k].dtype)...};
    auto result = make_pack<T>([&]([[maybe_unused]] int i) { return function(x[k][i]...); });
    if constexpr (std::is_same_v<T, float>) {
      if (y.dtype == DType::i32) result.words = make_pack<int32_t>([&](int i) { return result[i]; }).words;
    }
    store(item.output, item.count, result, y.strides[0]);
  }
}

template <class F, size_t... k>
void launch_map(F function, const MapLayout<sizeof...(k)>& layout, int64_t numel,
                std::index_sequence<k...> /*inputs*/) {
  with_float_type(float_of_same_size(layout.operands.back().dtype), [&]<class T>(T) {
    const int64_t packs = numel / layout.sizes[0] * ceil_div(layout.sizes[0], pack_size<T>);
    const unsigned blocks = blocks_for(packs, block_size * map_packs_per_thread);
    map_kernel<T, F, k...><<<blocks, block_size, 0, stream()>>>(function, layout, packs);
  });
}

/// y = function(inputs...), element by element.
template <class F, class... Inputs>
void map(F function, const Out& y, const Inputs&... inputs) {
  const MapLayout<sizeof...(Inputs)> layout({inputs..., as_input(y)});
  launch_map(function, layout, y.numel(), std::index_sequence_for<Inputs...>());
}

}  // namespace quern::cuda
