// Clipping, the update and the bf16 copy share one pass: clipped gradients are never stored, and each weight and
// moment is read once and written once.
#include <quern/core/cuda/pack.cuh>
#include <quern/core/kernels/optimizer.h>

namespace quern::cuda {
namespace {

constexpr int n = pack_size<float>;
static_assert(n == MomentRounding::size);

__global__ void plan_update_kernel(UpdatePolicy policy, const float* sum_of_squares, UpdateState* state) {
  policy.plan(*sum_of_squares, *state);
}

template <class Rule, class Moment>
__global__ void update_kernel(Rule rule, const UpdateState* plan, const float* grads, float* weights,
                              Moment* first_moments, Moment* second_moments, BFloat16* compute, int64_t count) {
  const int64_t at = thread_index() * n;
  const auto left = [&](const void* tensor) { return tensor ? count - at : 0; };
  const UpdateState state = *plan;
  const auto grad = load(grads + at, left(grads));
  const auto old_weight = load(weights + at, left(weights));
  const auto old_m = load<Moment, n>(first_moments + at, left(first_moments));
  const auto old_v = load<Moment, n>(second_moments + at, left(second_moments));
  if (state.skipped()) return;

  Floats<n> weight;
  Floats<n> m;
  Floats<n> v;
#pragma unroll
  for (int i = 0; i < n; ++i) {
    weight[i] = old_weight[i];
    m[i] = old_m[i];
    v[i] = old_v[i];
    rule(state, grad[i], weight[i], m[i], v[i]);
  }
  if constexpr (std::is_same_v<Moment, BFloat16>) {
    const MomentRounding rounding(state, at);
#pragma unroll
    for (int i = 0; i < n; ++i) rounding(i, m[i], v[i]);
  }
  const auto write = [&]<class T>(T* tensor, const Floats<n>& values) {
    store(tensor + at, left(tensor), make_pack<T, n>([&](int i) { return values[i]; }));
  };
  write(weights, weight);
  write(first_moments, m);
  write(second_moments, v);
  write(compute, weight);
}

template <class Moment, class Rule>
void update(Rule rule, const In& state, const In& grad, const Out& weights, const Out& m, const Out& v,
            const Out& compute) {
  update_kernel<<<blocks_for(weights.numel(), block_size * n), block_size, 0, stream()>>>(
      rule, state.data<UpdateState>(), grad.data<float>(), weights.data<float>(), m.data<Moment>(), v.data<Moment>(),
      compute.data<BFloat16>(), weights.numel());
}

}  // namespace

void plan_update(UpdatePolicy policy, In sum_of_squares, Out state) {
  plan_update_kernel<<<1, 1, 0, stream()>>>(policy, sum_of_squares.data<float>(), state.data<UpdateState>());
}

void adamw(AdamWRule rule, In state, In grad, Out weights, Out m, Out v, Out compute) {
  with_float_type(m.dtype, [&]<class Moment>(Moment) { update<Moment>(rule, state, grad, weights, m, v, compute); });
}

void sgd(SgdRule rule, In state, In grad, Out weights, Out m, Out compute) {
  update<float>(rule, state, grad, weights, m, {}, compute);
}

}  // namespace quern::cuda
