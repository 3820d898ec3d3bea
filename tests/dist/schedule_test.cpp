#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <string>
#include <utility>

#include <gtest/gtest.h>

#include <quern/core/error.h>
#include <quern/dist/pipeline/partition.h>
#include <quern/dist/pipeline/schedule.h>
#include <quern/dist/pipeline/simulator.h>

namespace quern::dist {
namespace {

using Schedules = std::vector<RankSchedule>;
using Counts = std::vector<int64_t>;

Schedules all_stages(const ScheduleSpec& spec) {
  Schedules schedules(spec.stages);
  for (int stage = 0; stage < spec.stages; ++stage) schedules[stage] = make_schedule(spec, stage);
  return schedules;
}

std::string compute_of(const RankSchedule& schedule) {
  std::string text;
  for (const Action& action : schedule) {
    if (!text.empty() && (action.forward || action.backward)) text += ' ';
    if (action.forward) text += fmt::format("F{}", action.forward->microbatch);
    if (action.backward) text += fmt::format("B{}", action.backward->microbatch);
  }
  return text;
}

testing::AssertionResult reports(const ScheduleSpec& spec, const Schedules& schedules, const std::string& fault) {
  try {
    simulate(spec, schedules);
  } catch (const Error& error) {
    if (std::string(error.what()).contains(fault)) return testing::AssertionSuccess();
    return testing::AssertionFailure() << error.what();
  }
  return testing::AssertionFailure() << "the simulator found no fault";
}

int64_t expected_in_flight(const ScheduleSpec& spec, int64_t stage) {
  const auto [p, v, m, paired, forward_only] = spec;
  if (forward_only) return 1;
  if (v == 1 && !paired) return std::min(m, p - stage);
  const int64_t groups = std::max<int64_t>(1, m / p);
  const int64_t largest_group = (m + groups - 1) / groups;
  return std::min(m * v, 2 * (p - stage - 1) + (v - 1) * largest_group + (paired ? 2 : 1));
}

void expect_textbook_figures(const ScheduleSpec& spec) {
  const auto [p, v, m, paired, forward_only] = spec;
  SCOPED_TRACE(
      fmt::format("{} stages, {} virtual, {} microbatches, paired {}, forward only {}", p, v, m, paired, forward_only));
  Simulation result;
  ASSERT_NO_THROW(result = simulate(spec, all_stages(spec)));
  for (int stage = 0; stage < p; ++stage) ASSERT_EQ(result.peak_in_flight[stage], expected_in_flight(spec, stage));
  // With fewer microbatches than stages, each lap of the ring takes as long as one microbatch needs for it.
  const int64_t slots = (v - 1) * std::max<int64_t>(m, p) + m + p - 1;
  ASSERT_NEAR(result.bubble, 1 - static_cast<double>(m * v) / static_cast<double>(slots), 1e-12);
}

TEST(Schedule, EverySpecFinishesWithTheTextbookBubbleAndMemory) {
  Counts counts(20);
  std::ranges::iota(counts, 1);
  counts.insert(counts.end(), {61, 128});
  for (int stages = 1; stages <= 8; ++stages) {
    for (int virtual_stages = 1; virtual_stages <= (stages == 1 ? 1 : 4); ++virtual_stages) {
      for (const int64_t microbatches : counts) {
        for (int mode = 0; mode < 4; ++mode) {
          ASSERT_NO_FATAL_FAILURE(
              expect_textbook_figures({stages, virtual_stages, microbatches, mode % 2 == 1, mode >= 2}));
        }
      }
    }
  }
}

TEST(Schedule, ALongPipelineFinishes) {
  for (const bool paired : {false, true}) expect_textbook_figures({32, 3, 255, paired});
}

TEST(Schedule, OneStageAccumulates) {
  EXPECT_EQ(compute_of(make_schedule({.microbatches = 3}, 0)), "F0 B0 F1 B1 F2 B2");
  EXPECT_EQ(compute_of(make_schedule({.microbatches = 3, .paired = true}, 0)), "F0 F1B0 F2B1 B2");
  EXPECT_EQ(compute_of(make_schedule({.microbatches = 3, .forward_only = true}, 0)), "F0 F1 F2");
}

TEST(Schedule, PairingDeepensTheWarmUp) {
  EXPECT_EQ(compute_of(make_schedule({.stages = 2, .microbatches = 4}, 0)), "F0 F1 B0 F2 B1 F3 B2 B3");
  EXPECT_EQ(compute_of(make_schedule({.stages = 2, .microbatches = 4, .paired = true}, 0)), "F0 F1 F2 F3B0 B1 B2 B3");
}

TEST(Schedule, RefusesWhatCannotBe) {
  EXPECT_THROW(make_schedule({.stages = 0}, 0), Error);
  EXPECT_THROW(make_schedule({.microbatches = 0}, 0), Error);
  EXPECT_THROW(make_schedule({.virtual_stages = 2}, 0), Error);
  EXPECT_THROW(make_schedule({.stages = 2}, 2), Error);
}

/// Paired interleaved 1F1B, written apart from make_schedule: groups of `stages` microbatches with the remainder last,
/// each input received just before its task and each output sent just after.
RankSchedule with_remainder_last(const ScheduleSpec& spec, int stage) {
  const int64_t p = spec.stages;
  const int64_t v = spec.virtual_stages;
  std::vector<Task> forwards;
  std::vector<Task> backwards;
  for (int64_t first = 0; first < spec.microbatches; first += p) {
    for (int64_t visit = 0; visit < v; ++visit) {
      for (int64_t microbatch = first; microbatch < std::min(first + p, spec.microbatches); ++microbatch) {
        forwards.push_back({stage + visit * p, microbatch});
        backwards.push_back({stage + (v - 1 - visit) * p, microbatch});
      }
    }
  }
  const int64_t count = std::ssize(forwards);
  const int64_t lead = std::min(count, 2 * (p - stage - 1) + 1 + (v - 1) * p);
  RankSchedule schedule(lead + count + 1);
  const auto place = [&](int64_t at, bool backward, Task task) {
    (backward ? schedule[at].backward : schedule[at].forward) = task;
    const int64_t from = task.chunk + (backward ? 1 : -1);
    const int64_t to = task.chunk + (backward ? -1 : 1);
    if (from >= 0 && from < p * v) schedule[at].receives.push_back({static_cast<int>(from % p), backward, task});
    if (to < 0 || to == p * v) return;
    schedule[at + 1].sends.push_back({static_cast<int>(to % p), backward, {to, task.microbatch}});
  };
  for (int64_t i = 0; i < count; ++i) place(i, false, forwards[i]);
  for (int64_t i = 0; i < count; ++i) place(lead + i, true, backwards[i]);
  return schedule;
}

TEST(Simulator, FindsThatAShortLastGroupDeadlocks) {
  const auto build = [](const ScheduleSpec& spec) {
    Schedules schedules(spec.stages);
    for (int stage = 0; stage < spec.stages; ++stage) schedules[stage] = with_remainder_last(spec, stage);
    return schedules;
  };
  const ScheduleSpec whole{4, 2, 8, true};
  const ScheduleSpec ragged{4, 2, 9, true};
  EXPECT_NO_THROW(simulate(whole, build(whole)));
  EXPECT_TRUE(reports(ragged, build(ragged), "deadlock"));
}

/// Two stages and two microbatches, to plant faults in.
class PlantedFault : public testing::Test {
 protected:
  static Transfer activation(int peer, int64_t microbatch) { return {peer, false, {1, microbatch}}; }
  static Transfer gradient(int peer, int64_t microbatch) { return {peer, true, {0, microbatch}}; }
  void SetUp() override { ASSERT_EQ(simulate(spec, stages).duration, 9); }

  ScheduleSpec spec{.stages = 2, .microbatches = 2};
  Schedules stages{{{.forward = Task{0, 0}},
                    {.sends = {activation(1, 0)}, .forward = Task{0, 1}},
                    {.sends = {activation(1, 1)}, .receives = {gradient(1, 0)}, .backward = Task{0, 0}},
                    {.receives = {gradient(1, 1)}, .backward = Task{0, 1}}},
                   {{.receives = {activation(0, 0)}, .forward = Task{1, 0}},
                    {.backward = Task{1, 0}},
                    {.sends = {gradient(0, 0)}, .receives = {activation(0, 1)}, .forward = Task{1, 1}},
                    {.backward = Task{1, 1}},
                    {.sends = {gradient(0, 1)}}}};
};

TEST_F(PlantedFault, BothSidesSendFirst) {
  for (RankSchedule& stage : stages) stage.insert(stage.begin() + 2, {.sends = std::exchange(stage[2].sends, {})});
  EXPECT_TRUE(reports(spec, stages,
                      "deadlock:\n"
                      "  stage 0, in action 2, waits to send the activation of microbatch 1 for chunk 1 to stage 1\n"
                      "  stage 1, in action 2, waits to send the gradient of microbatch 0 for chunk 0 to stage 0"));
}

TEST_F(PlantedFault, AGroupWouldHaveToCompleteInParts) {
  stages[1][1].receives = std::exchange(stages[1][2].receives, {});
  EXPECT_TRUE(reports(spec, stages, "deadlock"));
}

TEST_F(PlantedFault, ReceivesInTheWrongOrder) {
  stages[1][0].receives = {activation(0, 1), activation(0, 0)};
  stages[1][2].receives.clear();
  EXPECT_TRUE(reports(spec, stages, "where stage 1 expects the activation of microbatch 1"));
}

TEST_F(PlantedFault, AMissingSend) {
  stages[1].pop_back();
  EXPECT_TRUE(reports(spec, stages, "stage 1 sends nothing where stage 0 expects the gradient of microbatch 1"));
}

TEST_F(PlantedFault, ASendBeforeItsTask) {
  std::swap(stages[1][3], stages[1][4]);
  EXPECT_TRUE(reports(spec, stages, "holds no such output"));
}

TEST_F(PlantedFault, ATaskBeforeItsInput) {
  stages[1][1].receives = std::exchange(stages[1][0].receives, {});
  EXPECT_TRUE(reports(spec, stages, "the forward of microbatch 0 in chunk 1 before its input has arrived"));
}

TEST_F(PlantedFault, APairThatDependsOnItself) {
  stages[1][0].backward = std::exchange(stages[1][1].backward, {});
  EXPECT_TRUE(reports(spec, stages, "before its forward has ended"));
}

TEST_F(PlantedFault, AMissingTask) {
  stages[0][3].backward.reset();
  EXPECT_TRUE(reports(spec, stages, "stage 0 never runs the backward of microbatch 1 in chunk 0"));
}

TEST_F(PlantedFault, ARepeatedTask) {
  stages[0][3].forward = Task{0, 1};
  EXPECT_TRUE(reports(spec, stages, "the forward of microbatch 1 in chunk 0 twice"));
}

TEST_F(PlantedFault, MicrobatchesOutOfOrder) {
  std::swap(stages[0][0].forward, stages[0][1].forward);
  EXPECT_TRUE(reports(spec, stages, "before an earlier microbatch"));
}

TEST_F(PlantedFault, AnotherStagesTask) {
  stages[0][3].forward = Task{1, 0};
  EXPECT_TRUE(reports(spec, stages, "no such task"));
}

TEST(Simulator, TheCostliestChunkSetsThePace) {
  const ScheduleSpec spec{.stages = 2, .microbatches = 4};
  const Simulation result = simulate(spec, all_stages(spec), {{1, 2}, {3, 6}});
  EXPECT_EQ(result.duration, 1 + 4 * 9 + 2);
  EXPECT_DOUBLE_EQ(result.bubble, 1 - 48.0 / 78);
  EXPECT_THROW(simulate(spec, all_stages(spec), {{1, 2}}), Error);
}

TEST(Partition, GivesACostlyHeadFewerLayers) {
  EXPECT_EQ(partition(std::vector<double>{0, 1, 1, 1, 1, 1, 1, 1, 2}, 3), (Counts{0, 4, 7, 9}));
}

TEST(Partition, LeavesAFreeEmbeddingAloneOnlyIfItMust) {
  EXPECT_EQ(partition(std::vector<double>{0, 1, 0}, 2), (Counts{0, 2, 3}));
  EXPECT_EQ(partition(std::vector<double>{0, 1, 1}, 3), (Counts{0, 1, 2, 3}));
}

/// The costliest run, then the sum of squares.
std::pair<double, double> score(const std::vector<double>& costs, const Counts& bounds) {
  std::pair<double, double> result;
  for (size_t i = 1; i < bounds.size(); ++i) {
    EXPECT_LT(bounds[i - 1], bounds[i]);
    const double run = std::accumulate(costs.begin() + bounds[i - 1], costs.begin() + bounds[i], 0.0);
    result = {std::max(result.first, run), result.second + run * run};
  }
  return result;
}

TEST(Partition, NoOtherCutIsBetter) {
  constexpr int links = 9;
  std::mt19937 random(1);
  for (int trial = 0; trial < 20; ++trial) {
    std::vector<double> costs(links);
    for (double& cost : costs) cost = static_cast<double>(random() % 8);
    for (unsigned cuts = 0; cuts < 1U << (links - 1); ++cuts) {
      Counts other{0};
      for (int link = 1; link <= links; ++link) {
        if (link == links || (cuts >> (link - 1)) % 2 == 1) other.push_back(link);
      }
      const Counts bounds = partition(costs, std::ssize(other) - 1);
      ASSERT_EQ(bounds.size(), other.size());
      ASSERT_EQ(bounds.front(), 0);
      ASSERT_EQ(bounds.back(), links);
      ASSERT_LE(score(costs, bounds), score(costs, other));
    }
  }
}

TEST(Partition, RefusesWhatCannotBe) {
  EXPECT_THROW(partition(std::vector<double>{1, 1}, 3), Error);
  EXPECT_THROW(partition(std::vector<double>{1, 1}, 0), Error);
  EXPECT_THROW(partition(std::vector<double>{1, -1}, 2), Error);
  EXPECT_THROW(partition(std::vector<double>{1, std::nan("")}, 2), Error);
}

}  // namespace
}  // namespace quern::dist
