// The thread here takes none of the runtime's locks and makes no CUDA call, since a host that waits holds those.
#include <algorithm>
#include <condition_variable>
#include <set>

#include <fmt/ranges.h>
#include <unistd.h>

#include <quern/core/graph.h>
#include <quern/dist/comm/trail.h>
#include <quern/dist/comm/transport.h>
#include <quern/dist/watchdog.h>

namespace quern::dist {
namespace {

using Seconds = std::chrono::duration<double>;
using Clock = std::chrono::steady_clock;

constexpr Seconds tick{0.05};
constexpr Seconds backup_delay{4};

/// This rank's collectives, as seen at every tick.
class Observer {
 public:
  void look() {
    const std::vector<Trail::Position> now = Trail::positions();
    const std::pair counts{Trail::issued(), Graph::epoch()};
    // Time in which this process was suspended too, as a whole job can be, does not count.
    const Seconds passed = Clock::now() - looked_;
    looked_ = Clock::now();
    if (passed > 10 * tick) suspension_ = {passed, looked_};
    still_ = now == positions_ && counts == counts_ ? still_ + std::min(passed, 10 * tick) : Seconds();
    positions_.resize(now.size());
    for (size_t i = 0; i < now.size(); ++i) {
      if (now[i] != positions_[i] && !now[i].on_host && !now[i].collective.empty()) latest_ = now[i].collective;
    }
    positions_ = now;
    counts_ = counts;
  }

  Seconds stuck_for() const { return std::ranges::any_of(positions_, &Trail::Position::waiting) ? still_ : Seconds(); }

  /// The length of a suspension that has only just ended.
  Seconds away() const { return looked_ - suspension_.second < 20 * tick ? suspension_.first : Seconds(); }

  std::string describe() const {
    std::vector<std::string> waits;
    bool on_device = false;
    for (const auto& [collective, waiting, on_host] : positions_) {
      if (waiting) waits.push_back(collective);
      on_device |= waiting && !on_host;
    }
    const std::string now =
        waits.empty() ? "is busy outside any collective"
                      : fmt::format("has waited {:.1f} s in {}", still_.count(), fmt::join(waits, "; and in "));
    return on_device || latest_.empty() ? now : fmt::format("{}; it last finished {}", now, latest_);
  }

 private:
  std::vector<Trail::Position> positions_;
  std::pair<int64_t, int64_t> counts_;
  std::string latest_;
  Clock::time_point looked_ = Clock::now();
  Seconds still_{};
  std::pair<Seconds, Clock::time_point> suspension_;  ///< the latest one's length and end
};

/// The first and the last rank pass an alarm on to all others and hear from them, so that either may be the dead one.
[[noreturn]] void end_job(const World& world, Channel& channel, std::set<int> heard, Seconds grace) {
  const int last = world.size() - 1;
  const auto is_hub = [&](int rank) { return rank == 0 || rank == last; };
  for (int rank = 0; rank <= last; ++rank) {
    if (rank != world.rank() && (is_hub(rank) || is_hub(world.rank()))) channel.nudge(rank);
  }
  for (const auto end = Clock::now() + grace; Clock::now() < end; std::this_thread::sleep_for(tick / 10)) {
    while (const auto rank = channel.nudged_by()) heard.insert(*rank);
  }
  // One rank gives the verdict, and the others end the job only if it does not.
  if (world.rank() != 0 && (world.rank() != last || heard.contains(0))) std::this_thread::sleep_for(backup_delay);

  std::vector<int> silent;
  for (int rank = 0; is_hub(world.rank()) && rank <= last; ++rank) {
    if (rank != world.rank() && !heard.contains(rank)) silent.push_back(rank);
  }
  const std::string blame = silent.empty() ? "" : fmt::format(", and rank {} does not answer", fmt::join(silent, ", "));
  fmt::print(stderr, "error: the job hangs{}\n", blame);
  world.abort(1);
}

void watch(const std::stop_token& stop, const World& world, Channel& channel, const WatchdogOptions& options) {
  const Seconds grace = std::min(options.timeout / 6, Seconds(3));
  // The rest of the timeout is for hearing from the others, and for the launcher to end them.
  const Seconds patience = options.timeout - grace - std::min(options.timeout / 4, Seconds(10));
  std::mutex mutex;
  std::condition_variable_any never;
  std::unique_lock lock(mutex);
  Observer observer;
  for (bool spoken = false; !never.wait_for(lock, stop, tick, [&] { return stop.stop_requested(); });) {
    observer.look();
    const std::optional<int> alarmed_by = channel.nudged_by();
    // A launcher wakes a suspended rank in order to end it.
    if (alarmed_by && observer.away() > patience) {
      fmt::print(stderr, "rank {} was suspended for {:.1f} s\n", world.rank(), observer.away().count());
      std::this_thread::sleep_for(backup_delay);
      world.abort(1);
    }
    const bool hangs = alarmed_by || observer.stuck_for() > patience;
    const bool last_chance = !spoken && observer.stuck_for() > 5 * tick && options.told_to_end && options.told_to_end();
    if (hangs || last_chance) fmt::print(stderr, "rank {} {}\n", world.rank(), observer.describe());
    spoken |= last_chance;
    if (!hangs) continue;
    alarm(30);  // ends the process even if MPI cannot
    end_job(world, channel, {alarmed_by.value_or(world.rank())}, grace);
  }
}

}  // namespace

Watchdog::Watchdog(const World& world, const WatchdogOptions& options) : world_(world) {
  require(options.timeout > Seconds(), "Watchdog: the timeout cannot be {} s", options.timeout.count());
  if (world.size() == 1) return;
  watching_ = Trail::watch();
  thread_ = std::jthread(watch, std::cref(world_), std::ref(world.transport().channel("watchdog")), options);
}

}  // namespace quern::dist
