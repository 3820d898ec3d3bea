#pragma once

#include <span>
#include <vector>

#include <quern/core/runtime/history.h>

namespace quern::runtime {

/// Guesses, from the order of launches, how many multiprocessors collectives hold at a time. A matrix product deals
/// its tiles out in advance, so one that counts on a held multiprocessor ends only after the collective does.
/// A wrong guess costs only speed.
class Holds {
 public:
  void add(Mark collective, int multiprocessors, double microseconds);
  /// How many are held when a kernel starts on a stream that has `awaited` these tickets. Time then moves on.
  int during(double microseconds, std::span<const Ticket> awaited);

 private:
  struct Hold {
    Mark collective;
    int multiprocessors = 0;
    double end_us = 0;  ///< from now
  };

  std::vector<Hold> holds_;
};

}  // namespace quern::runtime
