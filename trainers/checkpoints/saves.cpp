#include <algorithm>

#include <nlohmann/json.hpp>

#include <quern/core/io/json.h>
#include <quern/trainers/checkpoints/experiment.h>
#include <quern/trainers/checkpoints/saved_model.h>
#include <quern/trainers/checkpoints/saves.h>
#include <quern/trainers/config/yaml.h>

namespace quern::trainers {
namespace {

constexpr const char* latest_note = "latest metrics";
constexpr const char* due_note = "evaluation is due";
constexpr const char* generation_config = "generation_config.json";

/// A base model's EOS is not what ends the turns that it has now learnt.
void stop_at_end_of_turn(const Trainer& trainer, dist::Texts& files) {
  using nlohmann::json;
  const Tokenizer& tokenizer = trainer.dataset().tokenizer.value();
  const auto id = tokenizer.added_token(ChatTemplate(tokenizer, trainer.config().data.chat_format).end_of_turn());
  if (!id) return;
  const auto found = files.find(generation_config);
  json generation = found == files.end() ? json::object() : parse_json_object(found->second, generation_config);
  const json known = generation.value("eos_token_id", json::parse(trainer.config().model.decoder.json)["eos_token_id"]);
  std::vector<json> ids(known.begin(), known.end());  // of a list, one id or null
  if (std::ranges::contains(ids, json(*id))) return;
  ids.emplace_back(*id);
  generation["eos_token_id"] = ids;
  files[generation_config] = generation.dump(2);
}

dist::Texts companions_of(const Trainer& trainer) {
  dist::Texts files = trainer.dataset().tokenizer_files();
  const auto& folder = trainer.config().model.from_pretrained;
  if (folder && exists(*folder / generation_config))
    files[generation_config] = read_config_file(*folder / generation_config);
  if (!trainer.dataset().chat_template.empty()) stop_at_end_of_turn(trainer, files);
  return files;
}

dist::CheckpointerOptions options_for(const Config& config, dist::Texts files) {
  files["config.json"] = config.model.decoder.json;
  return {config.checkpoint.keep_last, config.checkpoint.keep_best, std::move(files)};
}

bool resizes_a_step(const Change& change) {
  return change.key == "training.global_batch_size" || change.key == "data.seq_len";
}

}  // namespace

std::optional<dist::Checkpoint> newest_index(const Config& config, const dist::World& world) {
  return dist::use_newest_checkpoint(checkpoints_of(config.run.dir), world, [](const dist::Checkpoint& /*any*/) {})
      .found;
}

bool check_resume(const Config& config, const dist::Texts& experiment, const dist::World& world) {
  const auto newest = newest_index(config, world);
  if (!newest) return false;
  const std::vector<Change> changes = changes_since(newest->notes(), experiment, config);
  const auto is_allowed = [&](const Change& change) {
    return config.run.allow_changes || (change.is_file && config.run.allow_edited_data);
  };
  together(world, [&] {
    if (!newest->notes().contains(latest_note))
      reject("{} was not saved by train; give a new run.dir", newest->folder().string());
    if (!std::ranges::all_of(changes, is_allowed)) {
      reject(
          "{} holds step {} of another experiment:{}\ngive a new run.dir, or run.allow_changes=true to go on from "
          "there",
          config.run.dir.string(), newest->step(), list_changes(changes));
    }
    if (!config.training.steps && std::ranges::any_of(changes, resizes_a_step)) {
      reject("the {} steps so far had another size, so epochs and tokens would be miscounted:{}\ngive training.steps",
             newest->step(), list_changes(changes));
    }
  });
  if (!changes.empty() && world.rank() == 0)
    fmt::print("changed since step {}:{}\n\n", newest->step(), list_changes(changes));
  return true;
}

Saves::Saves(Trainer& trainer, dist::Texts experiment)
    : trainer_(trainer),
      experiment_(std::move(experiment)),
      companions_(companions_of(trainer)),
      checkpointer_(checkpoints_of(trainer.config().run.dir), trainer.model(), trainer.optimizer(), trainer.world(),
                    options_for(trainer.config(), companions_)) {}

Standing Saves::resume() {
  const Config& config = trainer_.config();
  const dist::Search search = checkpointer_.resume(/*fresh_moments=*/config.run.allow_changes);
  if (trainer_.world().rank() == 0) warn_of_damage(search);
  if (!search.found) return {};
  const dist::Texts& notes = search.found->notes();
  // Otherwise the saved rate stands, which a callback may have set.
  if (notes.at("optimizer.lr") != experiment_.at("optimizer.lr")) trainer_.optimizer().set_lr(config.optimizer.lr);
  if (notes.contains(base_model_note)) experiment_[base_model_note] = notes.at(base_model_note);
  return {parse_metrics(notes.at(latest_note)), parse_metrics(notes.at(best_note)), notes.contains(due_note)};
}

void Saves::save(const Standing& standing) {
  dist::Texts notes = experiment_;
  notes[latest_note] = format_metrics(standing.latest);
  notes[best_note] = format_metrics(standing.best);
  if (standing.evaluation_due) notes[due_note] = "true";
  checkpointer_.save(standing.latest.val_loss, std::move(notes));
}

}  // namespace quern::trainers
