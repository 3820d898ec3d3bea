// What makes a run the same experiment as the one that a checkpoint holds.
#pragma once

#include <quern/dist/checkpoint.h>
#include <quern/trainers/trainer.h>

namespace quern::trainers {

/// Every key with the value that it comes to on `device`, and the size and a checksum of each data file.
dist::Texts describe_experiment(const Setup& setup, Device device);

struct Change {
  std::string key;   ///< such as "optimizer.lr", or the key that names a file
  std::string what;  ///< for the user: the key or the file, and both values
  bool is_file = false;
};

/// What differs from a checkpoint's notes, among all that a resume must keep.
std::vector<Change> changes_since(const dist::Texts& notes, const dist::Texts& now, const Config& config);
/// The first few, each on a line of its own.
std::string list_changes(const std::vector<Change>& changes);

}  // namespace quern::trainers
