#include <algorithm>
#include <vector>

#include <quern/core/cpu/floats.h>
#include <quern/core/cpu/rows.h>
#include <quern/core/kernels/random.h>

namespace quern::cpu {

void dropout_factors(const DropoutMask& mask, const In& step, int64_t first, int64_t count, float* factors) {
  const uint32_t step_number = step ? *step.data<uint32_t>() : 0;
  const int64_t begin = mask.offset + first;
  const int64_t end = begin + count;
  for (int64_t position = begin; position < end;) {
    const RandomBits bits = mask.block(position, step_number);
    for (const int64_t stop = std::min(end, round_up(position + 1, 8)); position < stop; ++position) {
      factors[position - begin] = mask.factor(bits, static_cast<int>(position % 8));
    }
  }
}

void sample(Distribution distribution, uint64_t key, int64_t offset, In step, Out y) {
  const uint32_t now = step ? *step.data<uint32_t>() : 0;
  parallel_for(y.numel(), 8, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y.data<float>()[i] = distribution.sample(key, offset + i, now);
  });
}

void dropout(DropoutMask mask, In step, In x, In addend, Out y) {
  const FloatInput input(x);
  const FloatInput addends(addend);
  const FloatOutput output(y);
  parallel_for(x.numel(), 4, [&](int64_t begin, int64_t end) {
    std::vector<float> kept(end - begin);
    dropout_factors(mask, step, begin, end - begin, kept.data());
    std::ranges::transform(kept, std::span(input.at(begin), kept.size()), kept.begin(), std::multiplies<>());
    if (addends) add_to(kept.data(), addends.at(begin), end - begin);
    std::ranges::copy(kept, output.at(begin));
  });
  output.store();
}

}  // namespace quern::cpu
