#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace quern::trainers {

struct StepMetrics {
  int64_t step = 0;      ///< from 1
  int64_t tokens = 0;    ///< trained on so far, this step included
  double loss = 0;       ///< before the update
  double grad_norm = 0;  ///< before clipping
  double lr = 0;
  std::optional<double> val_loss;  ///< after the update
  double step_ms = 0;
  double tokens_per_sec = 0;  ///< of the whole job
  std::optional<double> mfu;  ///< a fraction; empty where the device's peak is unknown
  double peak_gib = 0;
  std::optional<double> aux_loss;     ///< only for a model that has one
  std::optional<double> max_load;     ///< only for a mixture of experts
  std::map<std::string, double> own;  ///< from a callback
};

struct TaggedValue {
  std::string_view tag;
  std::optional<double> value;
};
/// All but the step, under the names that they have in metrics.jsonl and in TensorBoard.
std::vector<TaggedValue> scalars_of(const StepMetrics& metrics);

/// A line of metrics.jsonl, without its end, and the reverse. A null is read as NaN.
std::string format_metrics(const StepMetrics& metrics);
StepMetrics parse_metrics(std::string_view line);

/// How far a run has got.
struct Standing {
  StepMetrics latest;
  StepMetrics best;             ///< by validation loss
  bool evaluation_due = false;  ///< the latest step is still to be evaluated and logged
};

/// Whether a last line is what a job leaves that is killed while it writes.
bool is_half_written(std::string_view last_line);

/// metrics.jsonl: one flat object per step, at full precision. JSON has no NaN or infinity, so they become null.
class MetricsFile {
 public:
  /// Goes on after the records up to step `kept`, and drops the rest. The file's folder must exist.
  explicit MetricsFile(std::filesystem::path path, int64_t kept = 0);

  /// Steps must rise, so a step's validation loss goes into its one record. The line is flushed.
  void write(const StepMetrics& metrics);

 private:
  void check_stream() const;

  std::filesystem::path path_;
  std::ofstream out_;
  int64_t last_step_ = 0;
};

}  // namespace quern::trainers
