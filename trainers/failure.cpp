#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <thread>
#include <tuple>

#include <unistd.h>

#include <quern/dist/comm/channel.h>
#include <quern/trainers/failure.h>

namespace quern::trainers {
namespace {

int status_of(const std::exception& error) { return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1; }

void print_error(std::string_view message) {
  std::fflush(stdout);
  fmt::print(stderr, "error: {}\n", message);
}

/// The others may be waiting in a collective, or about to fail alike. Higher ranks hold back, so that the first to
/// speak has usually ended them by then: Open MPI takes up to two seconds over that.
[[noreturn]] void abort_job(const dist::World& world, const std::exception& error) {
  std::this_thread::sleep_for(std::chrono::duration<double>(world.rank() > 0 ? 2.5 + std::log2(world.rank()) / 4 : 0));
  print_error(world.size() > 1 ? fmt::format("on rank {}: {}", world.rank(), error.what()) : error.what());
  world.abort(status_of(error));
}

/// SIGBUS is how the system reports a read of a mapped file past its end.
void explain_lost_pages(int /*signal*/) {
  constexpr std::string_view message =
      "error: a file was shortened, or its disk failed, while it was being read; the same command resumes from the "
      "last save\n";
  std::ignore = write(STDERR_FILENO, message.data(), message.size());
  std::_Exit(1);
}

}  // namespace

int exit_status_of(const std::function<void(const dist::World&)>& command) {
  std::optional<dist::World> world;
  try {
    world.emplace(dist::init(Device::cpu));
    std::signal(SIGBUS, explain_lost_pages);
    command(*world);
    return 0;
  } catch (const std::exception& error) {
    if (world && dynamic_cast<const dist::Agreed*>(&error) == nullptr) abort_job(*world, error);
    if (!world || world->rank() == 0) print_error(error.what());
    return status_of(error);
  }
}

}  // namespace quern::trainers
