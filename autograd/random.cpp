#include <quern/autograd/pass.h>
#include <quern/autograd/random.h>
#include <quern/core/graph.h>
#include <quern/core/kernels/random.h>

namespace quern {
namespace {

Tensor sample(const Distribution& distribution, const Shape& shape, Device device) {
  Tensor result = Tensor::empty(shape, DType::f32, device);
  const Draw draw = next_draw(result.numel());
  kernels::sample(distribution, draw.key, draw.offset, draw.step, result);
  return result;
}

}  // namespace

void set_seed(uint64_t seed) { current_pass().frames.front() = {.key = seed}; }

Tensor randn(const Shape& shape, Device device) { return sample({.spread = 1}, shape, device); }

Tensor rand(const Shape& shape, Device device) {
  return sample({.center = 0.5F, .spread = 0.5F, .normal = false}, shape, device);
}

uint64_t key_of(std::string_view name) {
  uint64_t key = 0;
  for (const char letter : name) key = derive_key(key, static_cast<unsigned char>(letter));
  return key;
}

Draw next_draw(int64_t elements) {
  Pass& pass = current_pass();
  require(pass.step || !Graph::capturing(),
          "every replay would repeat this random draw: give current_pass().step a counter that the graph advances");
  Frame& frame = pass.frames.back();
  return {derive_key(frame.key, ++frame.draws),
          pass.microbatch.first_sample * ceil_div(elements, pass.microbatch.samples), pass.step};
}

}  // namespace quern
