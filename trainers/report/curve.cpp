#include <quern/trainers/report/curve.h>

namespace quern::trainers {
namespace {

StepSpan merged(StepSpan span, const StepSpan& next) {
  span.last_step = next.last_step;
  span.not_finite += next.not_finite;
  if (next.finite == 0) return span;
  const double share = static_cast<double>(next.finite) / static_cast<double>(span.finite + next.finite);
  span.mean = span.finite > 0 ? std::lerp(span.mean, next.mean, share) : next.mean;
  span.low = std::fmin(span.low, next.low);
  if (span.finite == 0 || next.high > span.high) {
    span.high = next.high;
    span.high_step = next.high_step;
  }
  span.finite += next.finite;
  return span;
}

StepSpan single(int64_t step, double value) {
  if (!std::isfinite(value)) return {.first_step = step, .last_step = step, .not_finite = 1};
  return {.first_step = step,
          .last_step = step,
          .finite = 1,
          .mean = value,
          .low = value,
          .high = value,
          .high_step = step};
}

}  // namespace

void Curve::add(int64_t step, double value) {
  latest_ = value;
  if (!spans_.empty() && spans_.back().records() < records_per_span_) {
    spans_.back() = merged(spans_.back(), single(step, value));
    return;
  }
  if (spans_.size() == max_spans) {
    for (size_t i = 0; i < max_spans / 2; ++i) spans_[i] = merged(spans_[2 * i], spans_[2 * i + 1]);
    spans_.resize(max_spans / 2);
    records_per_span_ *= 2;
  }
  spans_.push_back(single(step, value));
}

}  // namespace quern::trainers
