#pragma once

#include <quern/dist/checkpoint.h>
#include <quern/trainers/checkpoints/saved_model.h>
#include <quern/trainers/metrics/metrics.h>
#include <quern/trainers/trainer.h>

namespace quern::trainers {

/// The newest checkpoint in `run.dir` whose index can be read. All ranks call it.
std::optional<dist::Checkpoint> newest_index(const Config& config, const dist::World& world);

/// Throws if the newest checkpoint in `run.dir` is of another experiment and the config does not allow that. Returns
/// whether there is a checkpoint. All ranks call it, and it writes nothing.
bool check_resume(const Config& config, const dist::Texts& experiment, const dist::World& world);

/// A run's checkpoints: the trainer's state, with all that resuming, `export` and `generate` need beside it.
class Saves {
 public:
  Saves(Trainer& trainer, dist::Texts experiment);

  /// Loads the newest good checkpoint. Without any, the result is that of step 0.
  Standing resume();
  void save(const Standing& standing);
  /// The folder that the weights first came from, whatever the config says by now.
  const std::string& base_model() const { return experiment_.at(base_model_note); }
  /// The files that go with the weights.
  const dist::Texts& companions() const { return companions_; }
  dist::Checkpointer& checkpointer() { return checkpointer_; }

 private:
  Trainer& trainer_;
  dist::Texts experiment_;
  dist::Texts companions_;
  dist::Checkpointer checkpointer_;
};

}  // namespace quern::trainers
