#include <cerrno>
#include <cmath>
#include <cstring>
#include <string>

#include <nlohmann/json.hpp>

#include <quern/core/error.h>
#include <quern/trainers/metrics/metrics.h>

namespace quern::trainers {
namespace {

/// fmt writes the shortest digits that read back as the same double.
std::string field(std::string_view key, std::optional<double> value) {
  if (!value) return "";
  return fmt::format(", {}: {}", nlohmann::json(key).dump(),
                     std::isfinite(*value) ? fmt::format("{}", *value) : "null");
}

/// Up to the later records, or half of one, that a killed job leaves, and less the last line's end, which an editor may
/// have taken. Other lines before that point stay.
size_t bytes_up_to(const std::filesystem::path& path, int64_t kept) {
  std::ifstream in(path);
  size_t read = 0;
  size_t end = 0;
  for (std::string line; kept > 0 && std::getline(in, line);) {
    if (in.peek() == EOF && is_half_written(line)) break;
    const auto record = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (record.contains("step") && record["step"].is_number() && record["step"] > kept) break;
    end = read + line.size();
    read = end + 1;
  }
  return end;
}

}  // namespace

std::vector<TaggedValue> scalars_of(const StepMetrics& metrics) {
  std::vector<TaggedValue> scalars{{"tokens", static_cast<double>(metrics.tokens)},
                                   {"train/loss", metrics.loss},
                                   {"train/aux_loss", metrics.aux_loss},
                                   {"train/grad_norm", metrics.grad_norm},
                                   {"train/lr", metrics.lr},
                                   {"val/loss", metrics.val_loss},
                                   {"perf/step_ms", metrics.step_ms},
                                   {"perf/tokens_per_sec", metrics.tokens_per_sec},
                                   {"perf/mfu", metrics.mfu},
                                   {"mem/peak_gib", metrics.peak_gib},
                                   {"moe/max_load", metrics.max_load}};
  for (const auto& [tag, value] : metrics.own) scalars.push_back({tag, value});
  return scalars;
}

std::string format_metrics(const StepMetrics& metrics) {
  std::string line = fmt::format(R"({{"step": {})", metrics.step);
  for (const auto& [tag, value] : scalars_of(metrics)) line += field(tag, value);
  return line + "}";
}

StepMetrics parse_metrics(std::string_view line) {
  const auto record = nlohmann::json::parse(line);
  std::map<std::string, double> rest;
  for (const auto& [tag, value] : record.items()) rest[tag] = value.is_null() ? NAN : value.get<double>();
  std::erase_if(rest, [](const auto& entry) { return entry.first == "step" || entry.first == "tokens"; });
  const auto take = [&](const char* tag) {
    const auto entry = rest.extract(tag);
    return entry ? std::optional(entry.mapped()) : std::nullopt;
  };
  StepMetrics metrics{.step = record.at("step"),
                      .tokens = record.at("tokens"),
                      .loss = take("train/loss").value_or(0),
                      .grad_norm = take("train/grad_norm").value_or(0),
                      .lr = take("train/lr").value_or(0),
                      .val_loss = take("val/loss"),
                      .step_ms = take("perf/step_ms").value_or(0),
                      .tokens_per_sec = take("perf/tokens_per_sec").value_or(0),
                      .mfu = take("perf/mfu"),
                      .peak_gib = take("mem/peak_gib").value_or(0),
                      .aux_loss = take("train/aux_loss"),
                      .max_load = take("moe/max_load")};
  metrics.own = std::move(rest);
  return metrics;
}

bool is_half_written(std::string_view last_line) {
  const bool begun = last_line.starts_with('{') || last_line.starts_with('\0');  // a lost disk block reads as zeros
  return begun && !last_line.contains("}\r") && !nlohmann::json::accept(last_line);
}

MetricsFile::MetricsFile(std::filesystem::path path, int64_t kept) : path_(std::move(path)), last_step_(kept) {
  size_t bytes = 0;
  if (std::error_code absent; is_regular_file(path_, absent)) {
    bytes = bytes_up_to(path_, kept);
    resize_file(path_, bytes);
  }
  out_.open(path_, std::ios::app);
  if (bytes > 0) out_ << '\n' << std::flush;
  check_stream();
}

void MetricsFile::write(const StepMetrics& metrics) {
  require(metrics.step > last_step_, "{}: step {} cannot follow step {}", path_.string(), metrics.step, last_step_);
  last_step_ = metrics.step;
  out_ << format_metrics(metrics) << '\n' << std::flush;
  check_stream();
}

void MetricsFile::check_stream() const {
  if (!out_) fail("cannot write {}: {}", path_.string(), std::strerror(errno));
}

}  // namespace quern::trainers
