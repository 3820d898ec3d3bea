#include <random>

#include <quern/core/io/atomic_file.h>
#include <quern/core/scope_exit.h>
#include <quern/trainers/failure.h>
#include <quern/trainers/run_folder.h>

namespace quern::trainers {
namespace {

void write_file(const std::filesystem::path& path, std::string_view text) {
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

}  // namespace

void prepare_run_folder(const Config& config, const dist::World& world) {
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
  });
  together(world, [&] {
    if (!exists(probe))
      reject("{} is {}, which must be shared by all hosts, but is not the folder that rank 0 has",
             config.cite("run.dir"), folder.string());
  });
  if (world.rank() == 0) write_file(folder / "config.yaml", to_yaml(config));
}

}  // namespace quern::trainers
