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

std::array<TaggedValue, 11> scalars_of(const StepMetrics& metrics) {
  return {{{"tokens", static_cast<double>(metrics.tokens)},
           {"train/loss", metrics.loss},
           {"train/aux_loss", metrics.aux_loss},
           {"train/grad_norm", metrics.grad_norm},
           {"train/lr", metrics.lr},
           {"val/loss", metrics.val_loss},
           {"perf/step_ms", metrics.step_ms},
           {"perf/tokens_per_sec", metrics.tokens_per_sec},
           {"perf/mfu", metrics.mfu},
           {"mem/peak_gib", metrics.peak_gib},
           {"moe/max_load", metrics.max_load}}};
}

MetricsFile::MetricsFile(std::filesystem::path path) : path_(std::move(path)), out_(path_) { check_stream(); }

void MetricsFile::write(const StepMetrics& metrics) {
  require(metrics.step > last_step_, "{}: step {} cannot follow step {}", path_.string(), metrics.step, last_step_);
  last_step_ = metrics.step;
  out_ << fmt::format(R"({{"step": {})", metrics.step);
  for (const auto& [tag, value] : scalars_of(metrics)) out_ << field(tag, value);
  out_ << "}\n" << std::flush;
  check_stream();
}

void MetricsFile::check_stream() const {
  if (!out_) fail("cannot write {}: {}", path_.string(), std::strerror(errno));
}

}  // namespace quern::trainers
