#include <array>
#include <atomic>
#include <csignal>

#include <quern/dist/comm/transport.h>
#include <quern/trainers/interruptions.h>

namespace quern::trainers {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::array<std::pair<int, const char*>, 3> signals{
    {{SIGUSR1, "SIGUSR1"}, {SIGTERM, "SIGTERM"}, {SIGINT, "SIGINT"}}};

const Clock::time_point process_start = Clock::now();
std::array<std::atomic<bool>, NSIG> caught;

}  // namespace

void catch_signal(int signal) {
  struct sigaction action{};
  action.sa_handler = [](int number) { caught[number] = true; };
  action.sa_flags = static_cast<int>(signal == SIGINT ? SA_RESTART | SA_RESETHAND : SA_RESTART);
  sigaction(signal, &action, nullptr);
}

bool has_caught(int signal) { return caught.at(signal); }

Interruptions::Interruptions(const Config& config, const dist::World& world, const dist::Checkpointer& checkpointer)
    : config_(config), channel_(world.transport().channel("interruptions")), checkpointer_(checkpointer) {}

void Interruptions::poll(bool has_trained) {
  const Clock::time_point now = Clock::now();
  const auto& limit = config_.training.time_limit;
  uint32_t wishes = checkpointer_.has_failed() ? save_failed : 0;
  // However short the limit, a job gets somewhere.
  if (has_trained && limit && now - process_start >= *limit) wishes |= out_of_time;
  if (channel_.rank() == 0 && now - saved_at_ >= config_.checkpoint.every && !checkpointer_.is_busy())
    wishes |= save_due;
  for (size_t i = 0; i < signals.size(); ++i) wishes |= has_caught(signals[i].first) ? first_signal << i : 0;

  // The first answer after a save is to a question from before it.
  const uint32_t stale = std::exchange(just_saved_, false) && channel_.size() > 1 ? save_due : 0;
  agreed_ |= channel_.vote(wishes) & ~stale;
}

std::string Interruptions::cause() const {
  for (size_t i = 0; i < signals.size(); ++i) {
    if ((agreed_ & (first_signal << i)) != 0) return signals[i].second;
  }
  return "training.time_limit";
}

void Interruptions::restart_clock() {
  saved_at_ = Clock::now();
  agreed_ &= ~save_due;
  just_saved_ = true;
}

}  // namespace quern::trainers
