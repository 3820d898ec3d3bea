// What can break into a run from outside, and how all ranks come to act on it at the same step.
#pragma once

#include <chrono>
#include <string>

#include <quern/dist/checkpoint.h>
#include <quern/trainers/config/config.h>

namespace quern::trainers {

/// From now on that signal asks the run to stop: SIGUSR1, SIGTERM or SIGINT. A second SIGINT ends the process.
void catch_signal(int signal);
bool has_caught(int signal);

class Interruptions {
 public:
  Interruptions(const Config& config, const dist::World& world, const dist::Checkpointer& checkpointer);

  /// All ranks call it at the same points, and then get the same answers below. It takes one more call for a rank's
  /// wish to count, so that none waits for another.
  void poll(bool has_trained);

  bool must_stop() const { return (agreed_ & ~save_due) != 0; }
  bool must_save() const { return agreed_ != 0; }
  /// Such as "SIGTERM".
  std::string cause() const;
  /// Call it at every save.
  void restart_clock();

 private:
  enum Wish : uint8_t { save_due = 1, save_failed = 2, out_of_time = 4, first_signal = 8 };

  const Config& config_;
  dist::Channel& channel_;
  const dist::Checkpointer& checkpointer_;
  std::chrono::steady_clock::time_point saved_at_ = std::chrono::steady_clock::now();
  uint32_t agreed_ = 0;
  bool just_saved_ = false;
};

}  // namespace quern::trainers
