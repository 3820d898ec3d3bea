#include <cerrno>
#include <cstring>
#include <random>

#include <sys/file.h>

#include <quern/core/io/atomic_file.h>
#include <quern/core/io/mapped_file.h>
#include <quern/core/scope_exit.h>
#include <quern/trainers/run_folder.h>

namespace quern::trainers {

RunFolder::RunFolder(const Config& config, const dist::World& world) {
  const std::filesystem::path& folder = config.run.dir;
  // A name that no host has looked up before, so that no cache of a network file system can hide it.
  const auto probe = folder / world.share(fmt::format(".probe-{:x}", std::random_device()())).front();
  const ScopeExit remove_probe([&] {
    std::error_code never_made;
    if (world.rank() == 0) remove(probe, never_made);
  });
  together(world, [&] {
    if (world.rank() > 0) return;
    try {
      create_directories(folder);
      write_file(probe, "");
    } catch (const std::exception& error) {
      reject("{} is {}, which must be a folder that can be written: {}", config.cite("run.dir"), folder.string(),
             error.what());
    }
    lock(config);
  });
  together(world, [&] {
    if (!exists(probe))
      reject("{} is {}, which must be shared by all hosts, but is not the folder that rank 0 has",
             config.cite("run.dir"), folder.string());
  });
}

/// The system lets go of the lock however the process ends, so none is ever stale.
void RunFolder::lock(const Config& config) {
  const std::filesystem::path path = config.run.dir / ".lock";
  lock_.reset(std::fopen(path.c_str(), "ae"));
  if (!lock_) reject("cannot write {}: {}", path.string(), std::strerror(errno));
  if (flock(fileno(lock_.get()), LOCK_EX | LOCK_NB) == 0) return;
  if (errno == EWOULDBLOCK) {
    reject("{} is {}, which another job is writing; wait for that to end, or give a new run.dir",
           config.cite("run.dir"), config.run.dir.string());
  }
  fmt::print(stderr, "warning: cannot lock {} ({}), so nothing keeps a second job out of this folder\n", path.string(),
             std::strerror(errno));
}

void write_resolved_config(const Config& config) {
  constexpr std::string_view heading = "# The resolved config of this run. train rewrites it at every start.\n";
  const std::filesystem::path path = config.run.dir / "config.yaml";
  const bool is_users = exists(path) && !MappedFile(path).text().starts_with(heading);
  write_file(is_users ? config.run.dir / "config.resolved.yaml" : path, std::string(heading) + to_yaml(config));
}

}  // namespace quern::trainers
