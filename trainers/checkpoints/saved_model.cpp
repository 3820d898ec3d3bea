#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <quern/core/io/json.h>
#include <quern/nn/hf/config.h>
#include <quern/nn/lora.h>
#include <quern/trainers/checkpoints/saved_model.h>
#include <quern/trainers/config/lora_type.h>
#include <quern/trainers/config/registry.h>
#include <quern/trainers/config/yaml.h>
#include <quern/trainers/metrics/metrics.h>

namespace quern::trainers {
namespace {

namespace fs = std::filesystem;

bool is_checkpoint(const fs::path& folder) { return fs::is_regular_file(folder / "index.json"); }

SavedModel load(const dist::Checkpoint& checkpoint, const nn::Placement& placement) {
  dist::Texts files = checkpoint.files();
  const auto balancing = checkpoint.notes().find("model.balancing");
  if (!files.contains("config.json") || balancing == checkpoint.notes().end())
    reject("{} was not saved by train, and does not say what model it holds", checkpoint.folder().string());
  const std::string text = files.extract("config.json").mapped();
  if (const std::string type = parse_json_object(text, "config.json").value("model_type", ""); !is_family(type)) {
    reject("{} holds a registered model, {}, which cannot be exported or sampled from", checkpoint.folder().string(),
           type);
  }
  nn::DecoderConfig config = nn::hf::parse_config(text);
  // Only the bias is part of the model; the other kinds of balancing are part of the loss.
  config.balancing = balancing->second == "bias" ? nn::Balancing::bias : nn::Balancing::none;

  auto model = std::make_unique<nn::Decoder>(config);
  if (const auto note = checkpoint.notes().find("model.lora"); note != checkpoint.notes().end()) {
    if (const auto lora = types::Lora::read(parse_yaml(note->second, checkpoint.folder())))
      nn::apply_lora(*model, *lora);
  }
  for (const nn::Parameter& parameter : model->parameters()) parameter.freeze();
  nn::initialize(*model, placement);
  checkpoint.load(*model, dist::alone(placement.device));
  return {std::move(model), checkpoint, std::move(files)};
}

dist::Checkpoint best_in(const fs::path& root) {
  std::optional<dist::Checkpoint> best;
  dist::Search search;
  for (const auto& [step, folder] : dist::list_checkpoints(root)) {
    try {
      const dist::Checkpoint& checkpoint = search.found.emplace(dist::Checkpoint(folder));
      if (checkpoint.score() && (!best || checkpoint.score() < best->score())) best = checkpoint;
    } catch (const InputError& damage) {
      search.damaged[folder] = damage.what();
    }
  }
  warn_of_damage(search);
  if (!best) reject("no checkpoint in {} has a validation loss, so none is the best", root.string());
  const dist::Texts& notes = search.found.value().notes();
  if (const auto note = notes.find(best_note); note != notes.end()) {
    const int64_t step = parse_metrics(note->second).step;
    if (step != best->step())
      fmt::print(stderr, "warning: step {} was the best, but is not kept; step {} is the best that is\n", step,
                 best->step());
  }
  return *best;
}

dist::Checkpoint numbered(const fs::path& root, const std::string& wanted) {
  std::vector<int64_t> steps;
  for (const auto& [step, folder] : dist::list_checkpoints(root)) {
    if (std::to_string(step) == wanted) return dist::Checkpoint(folder);
    steps.push_back(step);
  }
  reject("{} has no step {}; give best, or one of {}", root.string(), wanted, fmt::join(steps, ", "));
}

}  // namespace

bool holds_checkpoint(const fs::path& folder) {
  return is_checkpoint(folder) || !dist::list_checkpoints(checkpoints_of(folder)).empty();
}

SavedModel load_saved_model(const fs::path& folder, const nn::Placement& placement, const std::string& step) {
  if (!holds_checkpoint(folder))
    reject("{} holds no checkpoint; give the run.dir of a run that has saved one", folder.string());
  if (is_checkpoint(folder)) {
    if (!step.empty()) reject("{} is one checkpoint; to choose step {}, give its run.dir", folder.string(), step);
    return load(dist::Checkpoint(folder), placement);
  }
  const fs::path root = checkpoints_of(folder);
  if (!step.empty()) return load(step == "best" ? best_in(root) : numbered(root, step), placement);
  std::optional<SavedModel> saved;
  warn_of_damage(dist::use_newest_checkpoint(root, dist::alone(placement.device),
                                             [&](const dist::Checkpoint& found) { saved = load(found, placement); }));
  return std::move(saved).value();
}

void warn_of_damage(const dist::Search& search) {
  std::fflush(stdout);
  for (const auto& [folder, fault] : search.damaged)
    fmt::print(stderr, "warning: {} is damaged, and was not loaded: {}\n", folder.filename().string(), fault);
}

}  // namespace quern::trainers
