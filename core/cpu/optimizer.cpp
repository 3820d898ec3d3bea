#include <vector>

#include <quern/core/cpu/floats.h>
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

void round_moments(const UpdateState& state, int64_t first, float* m, float* v, int64_t count) {
  for (int64_t i = 0; i < count; i += MomentRounding::size) {
    const MomentRounding rounding(state, first + i);
    for (int lane = 0; lane < MomentRounding::size && i + lane < count; ++lane)
      rounding(lane, m[i + lane], v[i + lane]);
  }
}

template <class Rule>
void update(Rule rule, const In& state, const In& grad, const Out& weights, const Out& m, const Out& v,
            const Out& compute) {
  constexpr int64_t cost = 4;
  static_assert(chunk_cost % (cost * MomentRounding::size) == 0);
  const UpdateState plan = *state.data<UpdateState>();
  if (plan.skipped()) return;
  parallel_for(weights.numel(), cost, [&](int64_t begin, int64_t end) {
    const int64_t count = end - begin;
    std::vector<float> no_m(m ? 0 : count);
    std::vector<float> no_v(v ? 0 : count);
    const FloatOutput first(m.slice(0, begin, end), /*load=*/true);
    const FloatOutput second(v.slice(0, begin, end), /*load=*/true);
    float* run = weights.data<float>() + begin;
    update_run(rule, plan, grad.data<float>() + begin, run, m ? first.data() : no_m.data(),
               v ? second.data() : no_v.data(), count);
    if (m.dtype == DType::bf16) {
      round_moments(plan, begin, first.data(), second.data(), count);
      first.store();
      second.store();
    }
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
