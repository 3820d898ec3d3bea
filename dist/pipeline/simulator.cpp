#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>

#include <quern/core/error.h>
#include <quern/dist/pipeline/simulator.h>

namespace quern::dist {
namespace {

std::string describe(bool backward, Task task) {
  return fmt::format("the {} of microbatch {} in chunk {}", backward ? "backward" : "forward", task.microbatch,
                     task.chunk);
}

std::string describe(const Transfer& transfer) {
  return fmt::format("the {} of microbatch {} for chunk {}", transfer.gradient ? "gradient" : "activation",
                     transfer.task.microbatch, transfer.task.chunk);
}

/// Checks all that one stage's list decides alone: every task runs once, in order, and after its input.
class StageCheck {
 public:
  StageCheck(const ScheduleSpec& spec, int stage)
      : spec_(spec), stage_(stage), chunks_(int64_t{spec.stages} * spec.virtual_stages) {}

  /// Returns the peak of tasks in flight.
  int64_t walk(const RankSchedule& schedule) {
    int64_t in_flight = 0;
    int64_t peak = 0;
    for (const Action& action : schedule) {
      for (const Transfer& send : action.sends) {
        require(send.peer == owner(send.task.chunk) && outputs_.erase({send.gradient, send.task}) == 1,
                "stage {} sends {} to stage {}, but holds no such output for it", stage_, describe(send), send.peer);
      }
      for (const Transfer& receive : action.receives) inputs_.insert({receive.gradient, receive.task});
      // The backward goes first, so that it cannot use the forward that it is paired with.
      if (action.backward) run(true, *action.backward);
      if (action.forward) run(false, *action.forward);
      if (action.forward) peak = std::max(peak, ++in_flight);
      if (spec_.forward_only ? action.forward : action.backward) --in_flight;
    }
    for (int64_t chunk = stage_; chunk < chunks_; chunk += spec_.stages) {
      require_all_ran(false, chunk);
      if (!spec_.forward_only) require_all_ran(true, chunk);
    }
    return peak;
  }

 private:
  int64_t owner(int64_t chunk) const { return chunk % spec_.stages; }

  void run(bool backward, Task task) {
    const auto check = [&](bool holds, const char* fault) {
      if (!holds) fail("stage {} runs {} {}", stage_, describe(backward, task), fault);
    };
    check(task.chunk >= 0 && task.chunk < chunks_ && owner(task.chunk) == stage_ && task.microbatch >= 0 &&
              task.microbatch < spec_.microbatches && !(backward && spec_.forward_only),
          "but has no such task");
    int64_t& done = done_[{backward, task.chunk}];
    check(task.microbatch >= done, "twice");
    check(task.microbatch == done, "before an earlier microbatch");
    check(!backward || done_[{false, task.chunk}] > task.microbatch, "before its forward has ended");
    const int64_t direction = backward ? -1 : 1;
    const auto exists = [&](int64_t chunk) { return chunk >= 0 && chunk < chunks_; };
    check(!exists(task.chunk - direction) || inputs_.erase({backward, task}) == 1, "before its input has arrived");
    if (exists(task.chunk + direction)) outputs_.insert({backward, {task.chunk + direction, task.microbatch}});
    ++done;
  }

  void require_all_ran(bool backward, int64_t chunk) {
    const int64_t done = done_[{backward, chunk}];
    require(done == spec_.microbatches, "stage {} never runs {}", stage_, describe(backward, {chunk, done}));
  }

  ScheduleSpec spec_;
  int stage_;
  int64_t chunks_;
  std::map<std::pair<bool, int64_t>, int64_t> done_;  // Microbatches, by direction and chunk.
  std::set<std::pair<bool, Task>> inputs_, outputs_;  // By direction and consumer.
};

/// One end of a message.
struct Endpoint {
  int stage;
  size_t action;
  Transfer transfer;
};

/// For each action of each stage, the far ends of its messages.
using Partners = std::vector<std::vector<std::vector<Endpoint>>>;

Partners match_messages(const std::vector<RankSchedule>& schedules) {
  struct Channel {
    std::vector<Endpoint> sends, receives;
  };
  std::map<std::pair<int, int>, Channel> channels;
  Partners partners;
  for (int stage = 0; stage < std::ssize(schedules); ++stage) {
    partners.emplace_back(schedules[stage].size());
    for (size_t i = 0; i < schedules[stage].size(); ++i) {
      const Action& action = schedules[stage][i];
      for (const Transfer& t : action.sends) channels[{stage, t.peer}].sends.push_back({stage, i, t});
      for (const Transfer& t : action.receives) channels[{t.peer, stage}].receives.push_back({stage, i, t});
    }
  }
  for (const auto& [ends, channel] : channels) {
    const auto& [sends, receives] = channel;
    for (size_t i = 0; i < std::max(sends.size(), receives.size()); ++i) {
      const std::string sent = i < sends.size() ? describe(sends[i].transfer) : "nothing";
      const std::string expected = i < receives.size() ? describe(receives[i].transfer) : "nothing";
      require(sent == expected, "mismatched message: stage {} sends {} where stage {} expects {}", ends.first, sent,
              ends.second, expected);
      partners[sends[i].stage][sends[i].action].push_back(receives[i]);
      partners[receives[i].stage][receives[i].action].push_back(sends[i]);
    }
  }
  return partners;
}

/// The stages whose next groups complete together with that of `stage`, or none while one of them has yet to arrive.
std::vector<int> rendezvous(const Partners& partners, const std::vector<size_t>& next, int stage) {
  if (next[stage] == partners[stage].size()) return {};
  std::vector<int> stages{stage};
  for (size_t i = 0; i < stages.size(); ++i) {
    for (const Endpoint& far : partners[stages[i]][next[stages[i]]]) {
      if (next[far.stage] != far.action) return {};
      if (!std::ranges::contains(stages, far.stage)) stages.push_back(far.stage);
    }
  }
  return stages;
}

void require_no_deadlock(const std::vector<RankSchedule>& schedules, const std::vector<size_t>& next) {
  std::string waits;
  for (size_t stage = 0; stage < schedules.size(); ++stage) {
    if (next[stage] == schedules[stage].size()) continue;
    const Action& action = schedules[stage][next[stage]];
    const std::string who = fmt::format("\n  stage {}, in action {}, waits to", stage, next[stage]);
    for (const Transfer& t : action.sends) waits += fmt::format("{} send {} to stage {}", who, describe(t), t.peer);
    for (const Transfer& t : action.receives) {
      waits += fmt::format("{} receive {} from stage {}", who, describe(t), t.peer);
    }
  }
  require(waits.empty(), "deadlock:{}", waits);
}

double cost_of(const Action& action, const std::vector<ChunkCost>& costs) {
  const auto of = [&](Task task) { return costs.empty() ? ChunkCost{} : costs[task.chunk]; };
  return (action.forward ? of(*action.forward).forward : 0) + (action.backward ? of(*action.backward).backward : 0);
}

}  // namespace

Simulation simulate(const ScheduleSpec& spec, const std::vector<RankSchedule>& schedules,
                    const std::vector<ChunkCost>& costs) {
  const int64_t chunks = int64_t{spec.stages} * spec.virtual_stages;
  require(spec.stages >= 1 && std::ssize(schedules) == spec.stages, "simulate: got {} schedules for {} stages",
          schedules.size(), spec.stages);
  require(costs.empty() || std::ssize(costs) == chunks, "simulate: got {} costs for {} chunks", costs.size(), chunks);

  Simulation result;
  for (int stage = 0; stage < spec.stages; ++stage) {
    result.peak_in_flight.push_back(StageCheck(spec, stage).walk(schedules[stage]));
  }
  const Partners partners = match_messages(schedules);

  std::vector<size_t> next(spec.stages);
  std::vector<double> clock(spec.stages);
  double busy = 0;
  for (bool moved = true; std::exchange(moved, false);) {
    for (int first = 0; first < spec.stages; ++first) {
      const std::vector<int> stages = rendezvous(partners, next, first);
      double start = 0;
      for (const int stage : stages) start = std::max(start, clock[stage]);
      for (const int stage : stages) {
        const double cost = cost_of(schedules[stage][next[stage]++], costs);
        clock[stage] = start + cost;
        busy += cost;
        moved = true;
      }
    }
  }
  require_no_deadlock(schedules, next);

  result.duration = std::ranges::max(clock);
  if (result.duration > 0) result.bubble = 1 - busy / (result.duration * spec.stages);
  return result;
}

}  // namespace quern::dist
