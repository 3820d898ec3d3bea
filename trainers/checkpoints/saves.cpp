#include <algorithm>

#include <quern/trainers/checkpoints/experiment.h>
#include <quern/trainers/checkpoints/saved_model.h>
#include <quern/trainers/checkpoints/saves.h>
#include <quern/trainers/config/yaml.h>

namespace quern::trainers {
namespace {

constexpr const char* latest_note = "latest metrics";
constexpr const char* due_note = "evaluation is due";

dist::Texts companions_of(const Trainer& trainer) {
  constexpr const char* name = "generation_config.json";
  dist::Texts files = trainer.dataset().tokenizer_files();
  const auto& folder = trainer.config().model.from_pretrained;
  if (folder && exists(*folder / name)) files[name] = read_config_file(*folder / name);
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
