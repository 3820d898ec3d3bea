#include <quern/dist/watchdog.h>
#include <quern/trainers/checkpoints/experiment.h>
#include <quern/trainers/checkpoints/saved_model.h>
#include <quern/trainers/checkpoints/saves.h>
#include <quern/trainers/commands/commands.h>
#include <quern/trainers/out_of_memory.h>

namespace quern::trainers {
namespace {

/// Whether `run.dir` holds checkpoints of the config's model. The data and all else may differ.
bool has_own_checkpoint(const Setup& setup, const dist::World& world) {
  const Config& config = setup.config;
  const auto newest = newest_index(config, world);
  std::vector<Change> changes;
  together(world, [&] {
    if (!newest) return;
    changes = changes_since(newest->notes(), describe_experiment(setup, world.device()), config);
    std::erase_if(changes, [](const Change& change) { return !change.key.starts_with("model."); });
    if (changes.empty() || config.model.from_pretrained) return;
    reject("{} holds the checkpoints of another model:{}\ngive that model's keys, or another run.dir",
           config.run.dir.string(), list_changes(changes));
  });
  if ((!newest || !changes.empty()) && world.rank() == 0) {
    fmt::print("evaluating {}, since {} holds {}\n", config.model.from_pretrained.value_or("random weights").string(),
               config.run.dir.string(),
               newest ? "the checkpoints of another model:" + list_changes(changes) : "no checkpoint");
  }
  return newest && changes.empty();
}

/// Gives its step.
int64_t load_newest(const Trainer& trainer) {
  const dist::World& world = trainer.world();
  const dist::Search search =
      dist::use_newest_checkpoint(checkpoints_of(trainer.config().run.dir), world,
                                  [&](const dist::Checkpoint& found) { found.load(trainer.model(), world); });
  const dist::Checkpoint& loaded = search.found.value();
  if (world.rank() == 0) {
    warn_of_damage(search);
    fmt::print("evaluating {}\n", loaded.folder().string());
  }
  return loaded.step();
}

}  // namespace

void evaluate(const std::vector<std::string>& words, const Callbacks& callbacks, const dist::World& world) {
  Setup setup = check_setup(words, world);
  together(world, [&] {
    if (!setup.dataset.validation)
      reject("there is nothing to evaluate on; give data.validation or data.validation_fraction");
  });
  const dist::World on_device = Trainer::join(setup.config);
  const bool has_checkpoint = setup.has_checkpoint = has_own_checkpoint(setup, on_device);
  const dist::Watchdog watchdog(world, {setup.config.debug.timeout});
  const std::unique_ptr<Trainer> trainer = make_trainer(std::move(setup), on_device);
  explaining_memory(*trainer, [&] {
    const int64_t step = has_checkpoint ? load_newest(*trainer) : 0;
    if (callbacks.on_start) callbacks.on_start(*trainer, step);
    const double loss = trainer->validation_loss().value_or(0);
    if (world.rank() == 0) fmt::print("validation loss {:.6f}\n", loss);
  });
}

}  // namespace quern::trainers
