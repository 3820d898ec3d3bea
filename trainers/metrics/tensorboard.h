#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#include <quern/trainers/metrics/metrics.h>

namespace quern::trainers {

/// A file of TensorBoard's events, under the tags of metrics.jsonl.
class EventFile {
 public:
  /// Adds a file to `folder`, which is made if need be. TensorBoard forgets what earlier files there say of
  /// `first_step` and later steps, so the steps that a resumed run repeats are shown once.
  EventFile(const std::filesystem::path& folder, int64_t first_step);

  /// The event is flushed.
  void write(const StepMetrics& metrics);

 private:
  void append(std::string event);

  std::filesystem::path path_;
  std::ofstream out_;
};

}  // namespace quern::trainers
