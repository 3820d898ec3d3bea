// A model out of a run's checkpoints, on one process and without the files that the run started from.
#pragma once

#include <quern/dist/checkpoint.h>
#include <quern/nn/models/decoder.h>

namespace quern::trainers {

inline std::filesystem::path checkpoints_of(const std::filesystem::path& run_dir) { return run_dir / "checkpoints"; }

/// In the checkpoints of a run on a pretrained model: that model's folder, as an absolute path.
constexpr const char* base_model_note = "base model";
/// The record of the step with the lowest validation loss so far.
constexpr const char* best_note = "best metrics";

struct SavedModel {
  std::unique_ptr<nn::Decoder> model;  ///< wholly frozen
  dist::Checkpoint checkpoint;         ///< its notes hold the run's keys
  dist::Texts companions;              ///< the tokenizer's files, and a pretrained model's generation_config.json
};

/// Whether `folder` is a run's folder with checkpoints in it, or one checkpoint.
bool holds_checkpoint(const std::filesystem::path& folder);

/// `step` is a number, "best", or empty for the newest that is not damaged. Throws InputError.
SavedModel load_saved_model(const std::filesystem::path& folder, const nn::Placement& placement,
                            const std::string& step = "");

/// Warns, on stderr, of the checkpoints that were passed over.
void warn_of_damage(const dist::Search& search);

}  // namespace quern::trainers
