#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

namespace quern::dist {

/// One microbatch in one chunk of the model. Chunk c of `stages * virtual_stages` lives on stage `c % stages`.
struct Task {
  int64_t chunk = 0;
  int64_t microbatch = 0;

  auto operator<=>(const Task&) const = default;
};

/// An activation, or its gradient, between two stages. On both sides `task` is the one that consumes it, so an
/// activation comes from chunk `task.chunk - 1` and a gradient from chunk `task.chunk + 1`.
struct Transfer {
  int peer = 0;
  bool gradient = false;
  Task task;

  bool operator==(const Transfer&) const = default;
};

/// First the sends and receives, as one group; then the compute, if any. With both tasks it is a pair, and neither
/// depends on the other. What is received may be for a later action.
struct Action {
  std::vector<Transfer> sends, receives;
  std::optional<Task> forward, backward;
};

struct ScheduleSpec {
  int stages = 1;
  int virtual_stages = 1;  ///< Chunks on each stage; above 1 it needs several stages.
  int64_t microbatches = 1;
  bool paired = false;        ///< Combined 1F1B: a forward and a backward share an action.
  bool forward_only = false;  ///< Evaluation, which has nothing to pair.
};

using RankSchedule = std::vector<Action>;

/// One stage's part of a 1F1B step; with one stage, gradient accumulation. Each chunk runs its forwards, and its
/// backwards, in rising microbatch order. Two stages list the messages from one to the other in the same order,
/// and no message of a group depends on another, so it does not matter how a communicator orders them.
RankSchedule make_schedule(const ScheduleSpec& spec, int stage);

}  // namespace quern::dist
