#pragma once

#include <cstdio>
#include <memory>

#include <quern/dist/world.h>
#include <quern/trainers/config/config.h>

namespace quern::trainers {

/// Makes `run.dir`, checks that all ranks see the same one, and keeps other jobs out of it while it lives.
class RunFolder {
 public:
  RunFolder(const Config& config, const dist::World& world);

 private:
  void lock(const Config& config);

  std::unique_ptr<std::FILE, int (*)(std::FILE*)> lock_{nullptr, std::fclose};
};

/// As config.yaml in `run.dir`; or as config.resolved.yaml, if a config.yaml there is the user's own.
void write_resolved_config(const Config& config);

}  // namespace quern::trainers
