#include <cerrno>
#include <cstring>
#include <fstream>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <quern/trainers/config/yaml.h>
#include <quern/trainers/data/text_file.h>
#include <quern/trainers/metrics/metrics.h>
#include <quern/trainers/report/run_log.h>

namespace quern::trainers {
namespace {

using nlohmann::json;

constexpr int64_t max_line_kib = 64;

class MetricsReader {
 public:
  MetricsReader(std::filesystem::path path, RunLog& log) : path_(std::move(path)), log_(log) {}

  void read() {
    std::ifstream file(path_, std::ios::binary);
    std::string buffer(max_line_kib * 1024 + 1, '\0');
    for (; file.getline(buffer.data(), std::ssize(buffer)); ++line_) {
      const bool ended = !file.eof();
      const std::string_view text =
          without_byte_order_mark(std::string_view(buffer).substr(0, file.gcount() - (ended ? 1 : 0)));
      if (text.find_first_not_of(" \t\r") == std::string_view::npos) continue;
      if (ended || !is_half_written(text)) add(json::parse(text, nullptr, false));
    }
    if (!file.is_open() || file.bad()) reject("cannot read {}: {}", path_.string(), std::strerror(errno));
    if (!file.eof())
      refuse(fmt::format("the line is over {} KiB, which is too long for a step's metrics", max_line_kib));
  }

 private:
  [[noreturn]] void refuse(std::string_view why) const { reject("{}:{}: {}", path_.string(), line_, why); }

  void add(const json& record) {
    if (!record.is_object())
      refuse(R"(the line must be one JSON object, such as {"step": 10, "train/loss": 2.5}, and end in LF or CRLF)");
    const auto given = record.find("step");
    const int64_t step = given != record.end() && given->is_number_integer() ? given->get<int64_t>() : 0;
    if (step < 1) refuse(R"(the line needs a "step" that is a whole number above 0)");
    if (step <= log_.last_step)
      refuse(fmt::format("step {} follows step {}, but steps must rise", step, log_.last_step));
    log_.last_step = step;
    for (const TaggedValue& known : scalars_of({})) {
      const auto value = record.find(known.tag);
      if (value == record.end()) continue;
      if (!value->is_number() && !value->is_null())
        refuse(fmt::format("{} is a JSON {}, but must be a number or null", known.tag, value->type_name()));
      log_.curves[std::string(known.tag)].add(step, value->is_null() ? NAN : value->get<double>());
    }
  }

  std::filesystem::path path_;
  RunLog& log_;
  int64_t line_ = 1;
};

/// Never cut short, since two long lists may differ only at their ends.
std::string whole_text(const Value& value) {
  if (value.is_null()) return "null";
  if (value.is_scalar()) return value.text;
  const bool map = value.kind == Value::Kind::map;
  std::vector<std::string> items;
  items.reserve(value.items.size());
  for (const Value& item : value.items) items.push_back((map ? item.name + ": " : "") + whole_text(item));
  return fmt::format("{}{}{}", map ? '{' : '[', fmt::join(items, ", "), map ? '}' : ']');
}

void flatten(const Value& map, const std::string& prefix, std::map<std::string, std::string>& keys) {
  for (const Value& item : map.items) {
    if (item.kind == Value::Kind::map) {
      flatten(item, prefix + item.name + ".", keys);
    } else if (!item.is_null()) {
      keys[prefix + item.name] = whole_text(item);
    }
  }
}

}  // namespace

RunLog read_run_log(const std::filesystem::path& folder) {
  std::error_code unreadable;
  if (!exists(folder / "metrics.jsonl", unreadable) && !unreadable)
    reject("{} holds no metrics.jsonl; give the folder of a run, which is its run.dir", folder.string());
  RunLog log{.folder = absolute(folder / "metrics.jsonl").lexically_normal().parent_path()};
  MetricsReader(folder / "metrics.jsonl", log).read();
  // Beside a resolved config, config.yaml is the user's own, and lacks the overrides.
  const auto config = folder / (exists(folder / "config.resolved.yaml") ? "config.resolved.yaml" : "config.yaml");
  if (exists(config)) flatten(parse_yaml_file(config), "", log.config.emplace());
  return log;
}

}  // namespace quern::trainers
