#include <algorithm>
#include <utility>

#include <quern/core/error.h>
#include <quern/dist/pipeline/schedule.h>

namespace quern::dist {
namespace {

/// Microbatches go through a stage's chunks in groups. One with fewer microbatches than there are stages would be due
/// at its next chunk before it has come round the ring, so the remainder is spread over the groups, larger first.
std::vector<int64_t> group_sizes(const ScheduleSpec& spec) {
  const int64_t groups = std::max<int64_t>(1, spec.microbatches / spec.stages);
  std::vector<int64_t> sizes(groups, spec.microbatches / groups);
  for (int64_t group = 0; group < spec.microbatches % groups; ++group) ++sizes[group];
  return sizes;
}

std::vector<Task> task_order(const ScheduleSpec& spec, int stage, bool backward) {
  std::vector<Task> tasks;
  int64_t first = 0;
  for (const int64_t size : group_sizes(spec)) {
    for (int64_t visit = 0; visit < spec.virtual_stages; ++visit) {
      const int64_t chunk = stage + spec.stages * (backward ? spec.virtual_stages - 1 - visit : visit);
      for (int64_t microbatch = first; microbatch < first + size; ++microbatch) tasks.push_back({chunk, microbatch});
    }
    first += size;
  }
  return tasks;
}

/// How many forwards a stage runs before it starts to alternate.
int64_t warm_up(const ScheduleSpec& spec, int stage) {
  const int64_t later_stages = spec.stages - stage - 1;
  if (!spec.paired && spec.virtual_stages == 1) return later_stages;
  // One more when paired, since a backward cannot share an action with its own forward.
  return 2 * later_stages + (spec.virtual_stages - 1) * group_sizes(spec).front() + (spec.paired ? 1 : 0);
}

/// A stage's actions, without their transfers.
RankSchedule compute_order(const ScheduleSpec& spec, int stage) {
  const auto forwards = task_order(spec, stage, false);
  const auto backwards = task_order(spec, stage, true);
  const int64_t count = std::ssize(forwards);
  const int64_t lead = spec.forward_only ? count : std::min(count, warm_up(spec, stage));
  RankSchedule actions;
  for (int64_t i = 0; i < lead; ++i) actions.push_back({.forward = forwards[i]});
  if (spec.forward_only) return actions;
  for (int64_t i = 0; i < count; ++i) {
    const bool alternating = lead + i < count;
    if (alternating) actions.push_back({.forward = forwards[lead + i]});
    if (!alternating || !spec.paired) actions.emplace_back();
    actions.back().backward = backwards[i];
  }
  return actions;
}

/// Plays every stage on one clock, an action a tick, and writes down what one of them does. Each output is handed over
/// right after the tick that made it, on both sides, so a group only ever meets groups of the same tick: no deadlock.
class Lockstep {
 public:
  Lockstep(const ScheduleSpec& spec, int stage)
      : spec_(spec),
        stage_(stage),
        chunks_(int64_t{spec.stages} * spec.virtual_stages),
        next_(spec.stages),
        forwards_done_(chunks_),
        backwards_done_(chunks_) {
    for (int s = 0; s < spec.stages; ++s) orders_.push_back(compute_order(spec, s));
  }

  RankSchedule play() {
    RankSchedule schedule;
    for (int64_t tick = 0, last_busy = 0; !finished(stage_) || communicates(); ++tick) {
      std::vector<int> running;
      for (int s = 0; s < spec_.stages; ++s) {
        if (!finished(s) && can_run(orders_[s][next_[s]], tick)) running.push_back(s);
      }
      if (!running.empty()) last_busy = tick;
      require(tick - last_busy < 2, "make_schedule: the stages wait for each other at tick {}", tick);

      const bool computes = std::ranges::contains(running, stage_);
      if (computes) {
        pending_.forward = orders_[stage_][next_[stage_]].forward;
        pending_.backward = orders_[stage_][next_[stage_]].backward;
      }
      if (computes || communicates()) schedule.push_back(std::exchange(pending_, {}));
      for (const int s : running) complete(s, orders_[s][next_[s]++]);
    }
    return schedule;
  }

 private:
  bool finished(int stage) const { return next_[stage] == orders_[stage].size(); }
  bool communicates() const { return !pending_.sends.empty() || !pending_.receives.empty(); }

  bool can_run(const Action& action, int64_t tick) const {
    // Interleaved stages form a ring, in which a forward would be held up by its neighbour's longer backward.
    const bool take_turns = spec_.virtual_stages > 1 && !spec_.paired;
    if (take_turns && action.backward.has_value() != (tick % 2 == 1)) return false;
    if (const auto& task = action.forward) {
      if (task->chunk > 0 && forwards_done_[task->chunk - 1] <= task->microbatch) return false;
    }
    const auto& task = action.backward;
    return !task || task->chunk == chunks_ - 1 || backwards_done_[task->chunk + 1] > task->microbatch;
  }

  void complete(int stage, const Action& action) {
    if (const auto& task = action.forward) {
      ++forwards_done_[task->chunk];
      hand_over(stage, false, {task->chunk + 1, task->microbatch});
    }
    if (const auto& task = action.backward) {
      ++backwards_done_[task->chunk];
      hand_over(stage, true, {task->chunk - 1, task->microbatch});
    }
  }

  void hand_over(int from, bool gradient, Task consumer) {
    if (consumer.chunk < 0 || consumer.chunk == chunks_) return;
    const auto to = static_cast<int>(consumer.chunk % spec_.stages);
    if (from == stage_) pending_.sends.push_back({to, gradient, consumer});
    if (to == stage_) pending_.receives.push_back({from, gradient, consumer});
  }

  ScheduleSpec spec_;
  int stage_;
  int64_t chunks_;
  std::vector<RankSchedule> orders_;
  std::vector<size_t> next_;
  std::vector<int64_t> forwards_done_, backwards_done_;  // Microbatches, by chunk.
  Action pending_;
};

}  // namespace

RankSchedule make_schedule(const ScheduleSpec& spec, int stage) {
  require(spec.stages >= 1 && spec.virtual_stages >= 1 && spec.microbatches >= 1,
          "make_schedule: stages ({}), virtual_stages ({}) and microbatches ({}) must each be at least 1", spec.stages,
          spec.virtual_stages, spec.microbatches);
  require(spec.stages > 1 || spec.virtual_stages == 1, "make_schedule: {} virtual_stages need more than one stage",
          spec.virtual_stages);
  require(stage >= 0 && stage < spec.stages, "make_schedule: there is no stage {} among {}", stage, spec.stages);
  return Lockstep(spec, stage).play();
}

}  // namespace quern::dist
