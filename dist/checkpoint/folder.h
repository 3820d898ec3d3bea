// The folder that holds the checkpoints. A name of the form step-N appears and disappears only by a rename, so
// whatever has one is complete. One process does all that is here.
#pragma once

#include <quern/dist/checkpoint.h>

namespace quern::dist::checkpoint {

std::filesystem::path folder_of(const std::filesystem::path& root, int64_t step);
/// Where that step is written, and where it goes to be removed.
std::filesystem::path draft_of(const std::filesystem::path& root, int64_t step);

/// Gives the draft its name, and returns once that is on disk.
void publish(const std::filesystem::path& root, int64_t step);
/// Removes what is neither among the last nor the best. One whose index cannot be read is neither counted nor removed.
void prune(const std::filesystem::path& root, const CheckpointerOptions& options);
/// Removes what a killed job left half written or half removed.
void remove_drafts(const std::filesystem::path& root);
void set_aside(const std::filesystem::path& damaged);

}  // namespace quern::dist::checkpoint
