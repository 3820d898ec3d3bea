// silu(gate) never reaches memory: backward finds it again, and writes both halves of the gradient in one pass.
#include <quern/core/cuda/pack.cuh>
#include <quern/core/kernels/elementwise.h>

namespace quern::cuda {
namespace {

/// Where a thread's pack is.
struct Place {
  int64_t gate;    ///< in x
  int64_t output;  ///< in y
  int64_t count;

  QUERN_DEVICE Place(int64_t rows, int64_t width, int n) {
    const int64_t row_packs = ceil_div(width, n);
    const int64_t row = thread_index() / row_packs;
    const int64_t column = (thread_index() - row * row_packs) * n;
    output = row * width + column;
    gate = output + row * width;
    count = row < rows ? width - column : 0;
  }
};

template <class T>
__global__ void swiglu_kernel(const T* x, T* y, int64_t rows, int64_t width) {
  const Place at(rows, width, pack_size<T>);
  const auto gate = load(x + at.gate, at.count);
  const auto up = load(x + at.gate + width, at.count);
  store(y + at.output, at.count, make_pack<T>([&](int i) { return fn::Silu{}(gate[i]) * up[i]; }));
}

template <class T>
__global__ void swiglu_backward_kernel(const T* x, const T* dy, T* dx, int64_t rows, int64_t width) {
  const Place at(rows, width, pack_size<T>);
  // The gate comes last, or the compiler starts on its sigmoid, and waits for it, before the other loads are under way.
  const auto grad = load(dy + at.output, at.count);
  const auto up = load(x + at.gate + width, at.count);
  const auto gate = load(x + at.gate, at.count);
  const auto dgate = make_pack<T>([&](int i) { return fn::Silu::slope(gate[i]) * up[i] * grad[i]; });
  const auto dup = make_pack<T>([&](int i) { return grad[i] * fn::Silu{}(gate[i]); });
  store(dx + at.gate, at.count, dgate);
  store(dx + at.gate + width, at.count, dup);
}

}  // namespace

void swiglu(In x, Out y) {
  const int64_t width = y.shape[-1];
  const int64_t rows = y.numel() / width;
  with_float_type(x.dtype, [&]<class T>(T) {
    const unsigned blocks = blocks_for(rows * ceil_div(width, pack_size<T>));
    swiglu_kernel<<<blocks, block_size, 0, stream()>>>(x.data<T>(), y.data<T>(), rows, width);
  });
}

void swiglu_backward(In x, In dy, Out dx) {
  const int64_t width = dy.shape[-1];
  const int64_t rows = dy.numel() / width;
  with_float_type(x.dtype, [&]<class T>(T) {
    const unsigned blocks = blocks_for(rows * ceil_div(width, pack_size<T>));
    swiglu_backward_kernel<<<blocks, block_size, 0, stream()>>>(x.data<T>(), dy.data<T>(), dx.data<T>(), rows, width);
  });
}

}  // namespace quern::cuda
