#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace quern::trainers {

/// Neighbouring records of one metric. Its figures are of the finite values, and NaN if there is none.
struct StepSpan {
  int64_t first_step = 0;
  int64_t last_step = 0;
  int64_t finite = 0;
  int64_t not_finite = 0;
  double mean = NAN;
  double low = NAN;
  double high = NAN;
  int64_t high_step = 0;

  int64_t records() const { return finite + not_finite; }
};

/// A metric over any number of steps, in bounded memory. Each record has its own span until there are too many; then
/// neighbours merge in pairs. Spans keep their extremes, so no spike is lost.
class Curve {
 public:
  static constexpr size_t max_spans = 800;

  /// Steps must rise.
  void add(int64_t step, double value);

  const std::vector<StepSpan>& spans() const { return spans_; }
  /// The last value that was added, finite or not.
  double latest() const { return latest_; }

 private:
  std::vector<StepSpan> spans_;
  int64_t records_per_span_ = 1;
  double latest_ = NAN;
};

}  // namespace quern::trainers
