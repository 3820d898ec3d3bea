#include <algorithm>
#include <array>
#include <set>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <quern/trainers/report/assets.h>
#include <quern/trainers/report/page.h>

namespace quern::trainers {
namespace {

using nlohmann::json;

/// Only these need their spans; the other tags give just their latest value.
constexpr std::array<std::string_view, 6> drawn_tags{
    "train/loss", "val/loss", "train/grad_norm", "train/lr", "perf/tokens_per_sec", "moe/max_load"};

/// The shortest end of the run's path that no other run's shares.
std::string name_of(const RunLog& run, const std::vector<RunLog>& runs) {
  const std::string path = run.folder.string();
  for (size_t slash = path.rfind('/'); slash > 0; slash = path.rfind('/', slash - 1)) {
    const auto shares_it = [&](const RunLog& other) {
      return other.folder != run.folder && other.folder.native().ends_with(path.substr(slash));
    };
    if (std::ranges::none_of(runs, shares_it)) return path.substr(slash + 1);
  }
  return run.folder;
}

/// Six digits are more than the page shows, and a third of the text.
double shortened(double value) { return std::strtod(fmt::format("{:.6g}", value).c_str(), nullptr); }

/// As `unpack` in page.js reads it. A NaN is written as null.
json pack(const StepSpan& span) {
  if (span.records() == 1) return {span.first_step, shortened(span.mean)};
  return {span.first_step,      shortened(span.mean), span.last_step, shortened(span.low),
          shortened(span.high), span.high_step,       span.not_finite};
}

json describe(const RunLog& run, const std::string& name) {
  json latest = json::object();
  json curves = json::object();
  for (const auto& [tag, curve] : run.curves) {
    latest[tag] = curve.latest();
    if (!std::ranges::contains(drawn_tags, tag)) continue;
    for (const StepSpan& span : curve.spans()) curves[tag].push_back(pack(span));
  }
  return {{"name", name},
          {"step", run.last_step},
          {"latest", latest},
          {"curves", curves},
          {"has_config", run.config.has_value()}};
}

/// For each key in which the runs that have a config differ: every run's value, or null.
json config_differences(const std::vector<RunLog>& runs) {
  std::set<std::string> keys;
  for (const RunLog& run : runs) {
    if (!run.config) continue;
    for (const auto& entry : *run.config) keys.insert(entry.first);
  }
  keys.erase("run.dir");
  json differences = json::object();
  for (const std::string& key : keys) {
    json values = json::array();
    std::set<std::optional<std::string>> distinct;
    for (const RunLog& run : runs) {
      const auto value = run.config && run.config->contains(key) ? std::optional(run.config->at(key)) : std::nullopt;
      values.push_back(value ? json(*value) : json());
      if (run.config) distinct.insert(value);
    }
    if (distinct.size() > 1) differences[key] = values;
  }
  return differences;
}

/// With no "<", nothing in users' text can end the script element. A folder's name need not be UTF-8.
std::string as_script_text(const json& data) {
  std::string text;
  for (const char c : data.dump(-1, ' ', false, json::error_handler_t::replace)) {
    text += c == '<' ? std::string_view("\\u003c") : std::string_view(&c, 1);
  }
  return text;
}

}  // namespace

std::string render_page(const std::vector<RunLog>& runs) {
  json data{{"runs", json::array()}, {"differences", config_differences(runs)}};
  for (const RunLog& run : runs) data["runs"].push_back(describe(run, name_of(run, runs)));
  constexpr std::string_view mark = "{{data}}";
  return std::string(page_template).replace(page_template.find(mark), mark.size(), as_script_text(data));
}

}  // namespace quern::trainers
