// Arithmetic, copies and fills: one pass each, with no broadcast or cast copy of an operand in memory.
#include <bit>

#include <quern/core/cuda/map.cuh>
#include <quern/core/kernels/elementwise.h>

namespace quern::cuda {
namespace {

struct Identity {
  QUERN_DEVICE float operator()(float x) const { return x; }
};

struct Constant {
  float value;
  QUERN_DEVICE float operator()() const { return value; }
};

__global__ void iota_kernel(int32_t* y, int64_t count) {
  const int64_t i = thread_index();
  if (i < count) y[i] = static_cast<int32_t>(i);
}

}  // namespace

void binary(fn::Binary op, In a, In b, Out y) {
  std::visit([&](auto function) { map(function, y, a, b); }, op);
}

void ternary(fn::Ternary op, In a, In b, In c, Out y) {
  std::visit([&](auto function) { map(function, y, a, b, c); }, op);
}

// An i32 passes through these two as the float with the same bits, which no arithmetic touches.
void copy(In x, Out y) {
  if (x.dtype == y.dtype) x.dtype = y.dtype = float_of_same_size(y.dtype);
  map(Identity{}, y, x);
}

void fill(double value, Out y) {
  const float bits =
      is_floating(y.dtype) ? static_cast<float>(value) : std::bit_cast<float>(static_cast<int32_t>(value));
  y.dtype = float_of_same_size(y.dtype);
  map(Constant{bits}, y);
}

void iota(Out y) { iota_kernel<<<blocks_for(y.numel()), block_size, 0, stream()>>>(y.data<int32_t>(), y.numel()); }

}  // namespace quern::cuda
