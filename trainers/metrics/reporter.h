#pragma once

#include <chrono>
#include <optional>

#include <quern/trainers/metrics/metrics.h>
#include <quern/trainers/metrics/progress.h>
#include <quern/trainers/metrics/tensorboard.h>
#include <quern/trainers/trainer.h>

namespace quern::trainers {

/// Times the steps, and on rank 0 writes their metrics to the terminal and to `run.dir`.
class Reporter {
 public:
  using Clock = std::chrono::steady_clock;

  /// Records of steps that the run is about to make again are dropped.
  Reporter(const Trainer& trainer, const Standing& standing);

  /// Call it as each step ends. A skipped update is said aloud.
  void count(const dist::StepReport& report);
  /// Its speed is the mean over the steps counted since the last `log`, the latest of which `ended` then.
  StepMetrics measure(const dist::StepReport& report, Clock::time_point ended);
  /// Restarts the clock at the end of the step, or of its evaluation.
  void log(const StepMetrics& metrics);
  const StepMetrics& best() const { return best_; }
  void note(std::string_view line);
  /// Prints the run's result.
  void conclude();

 private:
  const Trainer& trainer_;
  std::optional<MetricsFile> file_;
  std::optional<EventFile> events_;
  std::optional<Progress> progress_;
  std::optional<double> peak_flops_;
  Clock::time_point since_ = Clock::now();
  Clock::time_point ended_;
  int64_t steps_since_ = 0;
  StepMetrics latest_;
  StepMetrics best_;
};

}  // namespace quern::trainers
