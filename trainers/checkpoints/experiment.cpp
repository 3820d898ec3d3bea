#include <algorithm>
#include <array>
#include <set>

#include <nlohmann/json.hpp>

#include <quern/core/io/mapped_file.h>
#include <quern/dist/checkpoint/index.h>
#include <quern/trainers/assembly.h>
#include <quern/trainers/checkpoints/experiment.h>
#include <quern/trainers/checkpoints/saved_model.h>
#include <quern/trainers/config/given.h>
#include <quern/trainers/config/keys.h>
#include <quern/trainers/data/files.h>

namespace quern::trainers {
namespace {

using dist::checkpoint::checksum;
using nlohmann::json;

/// Between a key and the name of one of its files.
constexpr std::string_view file_mark = " file ";

bool must_stay(const std::string& key) {
  constexpr auto prefixes = std::to_array<std::string_view>(
      {"model.", "data.", "optimizer.", "lr_scheduler.", "run.seed", "training.global_batch_size", "training.precision",
       "training.fp8_exclude", "training.max_grad_norm"});
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return key.starts_with(prefix); });
}

/// A path may hold any bytes, and JSON only UTF-8.
std::string as_utf8(const std::string& text) {
  return json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace));
}

/// Reading all of a file would make starting slow. Its ends tell apart shards of equal size.
std::string describe_file(const std::filesystem::path& path) {
  constexpr size_t end = 4096;
  const MappedFile file(path);
  const std::string_view text = file.text();
  const std::string ends =
      fmt::format("{}{}", text.substr(0, end), text.substr(text.size() - std::min(end, text.size())));
  return fmt::format("{} bytes, checksum {:.8}", text.size(), checksum(ends));
}

}  // namespace

dist::Texts describe_experiment(const Setup& setup, Device device) {
  // Two ways of saying the same thing are the same experiment, and one way that has come to mean another thing is not.
  Config config = setup.config;
  config.model.config.reset();
  if (auto& folder = config.model.from_pretrained) folder = (*folder / "").lexically_normal().parent_path();
  for (auto* entries : {&config.data.train, &config.data.validation}) {
    for (DataEntry& entry : *entries) entry.path = entry.path.lexically_normal();
  }
  config.model.balancing = config.model.decoder.balancing;
  config.training.precision = config.training.precision.value_or(precision_on(device, config));
  config.checkpoint.export_dtype = config.checkpoint.export_dtype.value_or(precision_on(device, config));

  dist::Texts texts;
  const json model = json::parse(config.model.decoder.json);
  for (const auto& [name, value] : model.items()) texts["model." + name] = value.dump();
  for (const Key& key : keys_of(config)) texts[key.path] = as_utf8(key.write().value_or("unset"));
  if (const auto& folder = setup.config.model.from_pretrained) texts[base_model_note] = as_utf8(canonical(*folder));
  if (const auto& tokenizer = setup.dataset.tokenizer; tokenizer && !tokenizer->is_bytes())
    texts["data.tokenizer"] = fmt::format("one with checksum {:016x}", tokenizer->fingerprint());
  if (const std::string& source = setup.dataset.chat_template; !source.empty())
    texts["data.chat_format"] = "a template with checksum " + checksum(source);

  for (const auto& [key, entries] :
       {std::pair{"data.train", setup.config.data.train}, {"data.validation", setup.config.data.validation}}) {
    for (const DataEntry& entry : entries) {
      for (const DataFile& file : find_files(entry.path, config.data))
        texts[as_utf8(fmt::format("{}{}{}", key, file_mark, file.path.lexically_normal().string()))] =
            describe_file(file.path);
    }
  }
  return texts;
}

std::vector<Change> changes_since(const dist::Texts& notes, const dist::Texts& now, const Config& config) {
  std::set<std::string> names;
  for (const auto* texts : {&notes, &now}) {
    for (const auto& [name, value] : *texts) names.insert(name);
  }
  // A key that is newer than the checkpoint has changed only if the user gives it.
  for (const std::string& key : declared_paths()) {
    if (!notes.contains(key) && !config.origins.contains(key)) names.erase(key);
  }
  const auto value_in = [](const dist::Texts& texts, const std::string& name) {
    return texts.contains(name) ? texts.at(name) : "absent";
  };
  if (value_in(notes, base_model_note) == value_in(now, base_model_note)) names.erase("model.from_pretrained");
  std::vector<Change> changes;
  for (const std::string& name : names) {
    const std::string before = value_in(notes, name);
    const std::string after = value_in(now, name);
    if (!must_stay(name) || before == after) continue;
    const std::string key = name.substr(0, name.find(file_mark));
    changes.push_back({key, fmt::format("{} was {:.100}, and is now {:.100}", name, before, after), key != name});
  }
  std::ranges::stable_partition(changes, [](const Change& change) { return !change.is_file; });
  return changes;
}

std::string list_changes(const std::vector<Change>& changes) {
  constexpr size_t most = 12;
  std::string text;
  for (const Change& change : std::span(changes).first(std::min(changes.size(), most))) text += "\n  " + change.what;
  return changes.size() > most ? fmt::format("{}\n  and {} more", text, changes.size() - most) : text;
}

}  // namespace quern::trainers
