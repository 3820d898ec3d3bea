// Only the rows that are named move. An embedding's gradient is added straight into its table, with no sort and no
// dense gradient in between.
#include <algorithm>

#include <quern/core/cuda/fault.cuh>
#include <quern/core/kernels/index.h>

namespace quern::cuda {
namespace {

/// The rows of a table that `ids` names.
struct Lookup {
  const int32_t* ids;
  int64_t count;
  int64_t table_rows;
  int64_t width;
  IndexFault* fault;

  Lookup(const char* op, const In& indices, const Shape& table)
      : ids(indices.data<int32_t>()),
        count(indices.numel()),
        table_rows(table[0]),
        width(table.numel() / table[0]),
        fault(index_fault(op)) {}

  unsigned blocks(int n) const { return blocks_for(count * ceil_div(width, n)); }

  /// Calls `visit` with the offsets of this thread's pack, in the table and out of it, and what is left of its row.
  template <class F>
  QUERN_DEVICE void with_pack(int n, F visit) const {
    const int64_t row_packs = ceil_div(width, n);
    const int64_t row = thread_index() / row_packs;
    const int64_t column = (thread_index() - row * row_packs) * n;
    if (row >= count) return;
    const int64_t id = ids[row];
    if (check_index(id, table_rows, fault)) visit(id * width + column, row * width + column, width - column);
  }
};

template <class T>
__global__ void take_rows_kernel(Lookup lookup, const T* table, T* y) {
  lookup.with_pack(pack_size<T>,
                   [&](int64_t from, int64_t to, int64_t count) { store(y + to, count, load(table + from, count)); });
}

constexpr int table_pack = pack_size<float>;

template <class T>
__global__ void add_rows_kernel(Lookup lookup, const T* input, float* table) {
  lookup.with_pack(table_pack, [&](int64_t to, int64_t from, int64_t count) {
    const auto x = load<T, table_pack>(input + from, count);
#if __CUDA_ARCH__ >= 900
    if (Pack<float>::fits(table + to, count)) {
      atomicAdd(reinterpret_cast<float4*>(table + to), make_float4(x[0], x[1], x[2], x[3]));
      return;
    }
#endif
#pragma unroll
    for (int i = 0; i < table_pack; ++i) {
      if (i < count) atomicAdd(table + to + i, x[i]);
    }
  });
}

constexpr int64_t strip_width = int64_t{warp_size} * table_pack;

/// A block is one warp. It owns a strip of columns in every gridDim.y-th row of the table, and adds to them in order.
template <class T>
__global__ void add_rows_in_order_kernel(Lookup lookup, const T* input, float* table) {
  // NOLINTNEXTLINE(bugprone-implicit-widening-of-multiplication-result): a thread's offset in its block fits 32 bits
  const int64_t column = blockIdx.x * strip_width + threadIdx.x * table_pack;
  const int64_t count = lookup.width - column;
  for (int64_t first = 0; first < lookup.count; first += warp_size) {
    const bool present = first + threadIdx.x < lookup.count;
    const int32_t id = present ? lookup.ids[first + threadIdx.x] : 0;
    const bool owned = present && id % gridDim.y == blockIdx.y && check_index(id, lookup.table_rows, lookup.fault);
    for (unsigned pending = __ballot_sync(whole_warp, owned); pending != 0; pending &= pending - 1) {
      const int lane = __ffs(static_cast<int>(pending)) - 1;
      float* to = table + __shfl_sync(whole_warp, id, lane) * lookup.width + column;
      const auto x = load<T, table_pack>(input + (first + lane) * lookup.width + column, count);
      const auto total = load(to, count);
      store(to, count, make_pack<float>([&](int i) { return total[i] + x[i]; }));
    }
  }
}

template <class T>
__global__ void gather_kernel(const T* x, const int32_t* index, T* y, int64_t count, int64_t picks, int64_t width,
                              IndexFault* fault) {
  const int64_t i = thread_index();
  if (i < count && check_index(index[i], width, fault)) y[i] = x[i / picks * width + index[i]];
}

/// A thread takes a whole row, which keeps the order.
template <class T>
__global__ void scatter_add_kernel(const T* x, const int32_t* index, float* y, int64_t rows, int64_t picks,
                                   int64_t width, IndexFault* fault) {
  const int64_t row = thread_index();
  if (row >= rows) return;
  for (int64_t i = row * picks; i < (row + 1) * picks; ++i) {
    if (check_index(index[i], width, fault)) y[row * width + index[i]] += load_one(x + i);
  }
}

}  // namespace

void take_rows(In table, In ids, Out y) {
  const Lookup lookup("take_rows", ids, table.shape);
  with_float_type(float_of_same_size(y.dtype), [&]<class T>(T) {
    take_rows_kernel<<<lookup.blocks(pack_size<T>), block_size, 0, stream()>>>(lookup, table.data<T>(), y.data<T>());
  });
}

void add_rows(In x, In ids, Out table) {
  const Lookup lookup("add_rows", ids, table.shape);
  with_float_type(x.dtype, [&]<class T>(T) {
    if (settings().deterministic) {
      constexpr int64_t enough_warps = 4096;
      const unsigned strips = blocks_for(lookup.width, strip_width);
      const dim3 grid(strips, std::min(ceil_div(enough_warps, strips), lookup.table_rows));
      add_rows_in_order_kernel<<<grid, warp_size, 0, stream()>>>(lookup, x.data<T>(), table.data<float>());
    } else {
      add_rows_kernel<<<lookup.blocks(table_pack), block_size, 0, stream()>>>(lookup, x.data<T>(), table.data<float>());
    }
  });
}

void gather(In x, In index, Out y) {
  with_float_type(float_of_same_size(y.dtype), [&]<class T>(T) {
    gather_kernel<<<blocks_for(y.numel()), block_size, 0, stream()>>>(x.data<T>(), index.data<int32_t>(), y.data<T>(),
                                                                      y.numel(), index.shape[-1], x.shape[-1],
                                                                      index_fault("gather"));
  });
}

void scatter_add(In x, In index, Out y) {
  const int64_t picks = index.shape[-1];
  const int64_t rows = index.numel() / picks;
  with_float_type(x.dtype, [&]<class T>(T) {
    scatter_add_kernel<<<blocks_for(rows), block_size, 0, stream()>>>(
        x.data<T>(), index.data<int32_t>(), y.data<float>(), rows, picks, y.shape[-1], index_fault("scatter_add"));
  });
}

}  // namespace quern::cuda
