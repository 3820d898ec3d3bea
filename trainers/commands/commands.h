// What `train` can do. All ranks call each command; `words` are config files and overrides, as on the command line.
#pragma once

#include <string>
#include <vector>

#include <quern/dist/world.h>

namespace quern::trainers {

void train(const std::vector<std::string>& words, const dist::World& world);
void evaluate(const std::vector<std::string>& words, const dist::World& world);
/// Writes the page that compares these runs to the file `out`.
void write_report(const std::vector<std::string>& run_dirs, const std::string& out, const dist::World& world);

}  // namespace quern::trainers
