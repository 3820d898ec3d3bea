#include <cerrno>
#include <cmath>
#include <cstring>
#include <string>

#include <quern/core/error.h>
#include <quern/trainers/metrics/metrics.h>

namespace quern::trainers {
namespace {

/// fmt writes the shortest digits that read back as the same double.
std::string field(std::string_view key, std::optional<double> value) {
  if (!value) return "";
  return std::isfinite(*value) ? fmt::format(", \"{}\": {}", key, *value) : fmt::format(", \"{}\": null", key);
}

}  // namespace

MetricsFile::MetricsFile(std::filesystem::path path) : path_(std::move(path)), out_(path_) { check_stream(); }

void MetricsFile::write(const StepMetrics& metrics) {
  require(metrics.step > last_step_, "{}: step {} cannot follow step {}", path_.string(), metrics.step, last_step_);
  last_step_ = metrics.step;
  out_ << fmt::format(R"({{"step": {}, "tokens": {})", metrics.step, metrics.tokens)
       << field("train/loss", metrics.loss) << field("train/aux_loss", metrics.aux_loss)
       << field("train/grad_norm", metrics.grad_norm) << field("train/lr", metrics.lr)
       << field("val/loss", metrics.val_loss) << field("perf/step_ms", metrics.step_ms)
       << field("perf/tokens_per_sec", metrics.tokens_per_sec) << field("perf/mfu", metrics.mfu)
       << field("mem/peak_gib", metrics.peak_gib) << field("moe/max_load", metrics.max_load) << "}\n"
       << std::flush;
  check_stream();
}

void MetricsFile::check_stream() const {
  if (!out_) fail("cannot write {}: {}", path_.string(), std::strerror(errno));
}

}  // namespace quern::trainers
