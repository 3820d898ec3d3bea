// An op with kernels of its own: y = x + sin(a x)^2 / a, with one learnt frequency in `a` for each column of x.
// Compiled as C++, it has only its CPU kernels. With nvcc, it runs on a GPU if there is one.
#include <cmath>

#include <quern/autograd/function.h>
#include <quern/autograd/gradcheck.h>
#include <quern/autograd/ops.h>
#include <quern/autograd/random.h>
#include <quern/core/kernel.h>
#include <quern/core/portable.h>
#include <quern/core/raw.h>

#ifdef __CUDACC__
#include <quern/core/cuda/context.h>
#endif

using namespace quern;

namespace {

// The maths of one element, for both devices. A kernel reads each In and writes each Out; Quern orders it by that.

struct Snake {
  QUERN_PORTABLE void operator()(int64_t i, const In& xs, const In& as, const Out& y) const {
    const float x = xs.data<float>()[i];
    const float a = as.data<float>()[i % as.numel()];
    const float wave = sinf(a * x);
    y.data<float>()[i] = x + wave * wave / a;
  }
};

struct SnakeBackward {
  QUERN_PORTABLE void operator()(int64_t i, const In& xs, const In& as, const In& dy, const Out& dx,
                                 const Out& da) const {
    const float x = xs.data<float>()[i];
    const float a = as.data<float>()[i % as.numel()];
    const float wave = sinf(a * x);
    const float slope = sinf(2 * a * x);
    dx.data<float>()[i] = dy.data<float>()[i] * (1 + slope);
    da.data<float>()[i] = dy.data<float>()[i] * (x * slope - wave * wave / a) / a;
  }
};

template <class Element, class... Views>
void on_cpu(int64_t count, Views... views) {
  for (int64_t i = 0; i < count; ++i) Element()(i, views...);
}

#ifdef __CUDACC__
template <class Element, class... Views>
__global__ void each_element(int64_t count, Views... views) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) Element()(i, views...);
}

template <class Element, class... Views>
void on_gpu(int64_t count, Views... views) {
  each_element<Element, Views...><<<ceil_div(count, 256), 256, 0, cuda::stream()>>>(count, views...);
}
#endif

template <class Element, class... Views>
Kernel<int64_t, Views...> make_kernel(const char* name) {
#ifdef __CUDACC__
  return {name, on_cpu<Element, Views...>, on_gpu<Element, Views...>};
#else
  return {name, on_cpu<Element, Views...>};
#endif
}

Tensor snake(const Tensor& input, const Tensor& frequencies) {
  require(input.rank() > 0 && frequencies.shape() == Shape{input.size(-1)} && input.dtype() == DType::f32 &&
              frequencies.dtype() == DType::f32,
          "snake: {} and {} are not f32[..., n] and f32[n]", input, frequencies);
  const Tensor x = raw::contiguous(input);
  const Tensor a = raw::contiguous(frequencies);
  const Tensor y = raw::empty_like(x);
  make_kernel<Snake, In, In, Out>("snake")(x.numel(), x, a, y);

  return record("snake", {input, frequencies}, y, [x = Saved(x), a = Saved(a)](const Tensor& dy, Slots slots) {
    const Tensor dx = raw::empty_like(dy);
    const Tensor da = raw::empty_like(dy);
    make_kernel<SnakeBackward, In, In, In, Out, Out>("snake_backward")(dy.numel(), *x, *a, raw::contiguous(dy), dx, da);
    if (slots[0]) slots[0]->add(dx);
    if (slots[1]) slots[1]->add(sum_to(da, (*a).shape()));
  });
}

}  // namespace

int main() {
#ifndef __CUDACC__
  set_default_device(Device::cpu);
#endif
  const Tensor x = randn({50, 7});
  const Tensor a = rand({7}) + 0.5;
  const float error = mean(abs(snake(x, a) - (x + pow(sin(a * x), 2) / a))).item();
  check_gradients([](const Tensors& inputs) { return snake(inputs[0], inputs[1]); }, {x, a});
  fmt::print("on {}: off by {:.1e} from the composed ops, and both gradients are right\n", x.device(), error);
  return error < 1e-5 ? 0 : 1;
}
