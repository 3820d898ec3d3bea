#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>

#include <quern/trainers/metrics/metrics.h>

namespace quern::trainers {

/// "61.3 GiB" or "25 MiB".
std::string format_memory(double gib);

/// "step 1200/20000 | loss 3.1416 | ... | eta 4h14m". The estimate takes every step to be as long as this one.
std::string format_step(const StepMetrics& metrics, int64_t total_steps, bool colour = false);

/// Prints a line per step. On a terminal, and with no launcher between, the lines have colour and a bar below them.
class Progress {
 public:
  explicit Progress(int64_t total_steps, std::FILE* out = stdout);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  /// Erases the bar.
  ~Progress();

  void step(const StepMetrics& metrics);
  /// Moves the bar, and prints no line.
  void advance(int64_t step);
  /// Any other line. While the bar is up, print through here, or the two will mix.
  void note(std::string_view line);

 private:
  int64_t total_steps_;
  std::FILE* out_;
  bool terminal_;
  std::string bar_;
};

}  // namespace quern::trainers
