#include <vector>

#include <quern/core/cpu/parallel.h>
#include <quern/core/cpu/strided.h>
#include <quern/core/kernels/optimizer.h>

namespace quern::cpu {
namespace {

template <class Rule>
void update_run(Rule rule, UpdateState state, const float* grad, float* weights, float* m, float* v, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) rule(state, grad[i], weights[i], m[i], v[i]);
}

template <class Rule>
void update(Rule rule, const In& state, const In& grad, const Out& weights, const Out& m, const Out& v,
            const Out& compute) {
  const UpdateState plan = *state.data<UpdateState>();
  if (plan.skipped()) return;
  parallel_for(weights.numel(), 4, [&](int64_t begin, int64_t end) {
    const int64_t count = end - begin;
    std::vector<float> no_m(m ? 0 : count);
    std::vector<float> no_v(v ? 0 : count);
    float* run = weights.data<float>() + begin;
    update_run(rule, plan, grad.data<float>() + begin, run, m ? m.data<float>() + begin : no_m.data(),
               v ? v.data<float>() + begin : no_v.data(), count);
    if (!compute) return;
    convert({reinterpret_cast<const std::byte*>(run)}, {compute.bytes + begin * size_of(compute.dtype), compute.dtype},
            count);
  });
}

}  // namespace

void plan_update(UpdatePolicy policy, In sum_of_squares, Out state) {
  policy.plan(*sum_of_squares.data<float>(), *state.data<UpdateState>());
}

void adamw(AdamWRule rule, In state, In grad, Out weights, Out m, Out v, Out compute) {
  update(rule, state, grad, weights, m, v, compute);
}

void sgd(SgdRule rule, In state, In grad, Out weights, Out m, Out compute) {
  update(rule, state, grad, weights, m, {}, compute);
}

}  // namespace quern::cpu
