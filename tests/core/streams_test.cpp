// The door and the allocator: what must wait does, and nothing else.
#include <algorithm>
#include <future>
#include <random>

#include <quern/core/graph.h>
#include <quern/core/launch.h>
#include <quern/core/runtime/holds.h>
#include <quern/core/trace.h>

#include "numerics.h"

namespace quern::testing {
namespace {

using Floats = std::vector<float>;

constexpr int64_t size = 1024;
/// Time enough for a launch that fails to wait to get ahead. No test passes or fails by it otherwise.
constexpr double long_stall_us = 20'000;
/// A GPU waits for all its streams when it first loads a kernel, which would hide a missing wait in the first round.
constexpr int rounds = 3;

const std::byte* address_of(const Tensor& x) { return Launch("address").read(x).bytes; }

void on(std::string_view stream, const std::function<void()>& work) {
  const StreamScope scope(Stream::named(stream));
  work();
}

using Hold = std::function<void(std::string_view stream)>;

/// `scenario` finishes although the stream that it holds stands still from then on. A first run, with nothing held,
/// loads the kernels and fills the pools.
::testing::AssertionResult finishes_while_held(const std::function<void(const Hold&)>& scenario) {
  const Tensor marker = Tensor::zeros({});
  stall(Stream::current(), 0);
  scenario([](std::string_view /*stream*/) {});
  synchronize();

  std::promise<void> finished;
  bool gave_up = false;
  const auto block = [&gave_up, until = finished.get_future().share()](std::span<const float> /*values*/) {
    gave_up = until.wait_for(std::chrono::seconds(20)) == std::future_status::timeout;
  };
  scenario([&](std::string_view stream) { on(stream, [&] { marker.when_ready(block); }); });
  finished.set_value();
  synchronize();
  return gave_up ? ::testing::AssertionFailure() << "it waited for the held stream" : ::testing::AssertionSuccess();
}

/// Stress mode adds launches of its own, so each test says whether it wants them.
class Streams : public StressedTest {
 protected:
  void SetUp() override { settings().stress = false; }
};

TEST_F(Streams, ALateReaderSeesTheOldValuesOfABufferThatWasFreedAndReused) {
  for (int round = 1; round <= rounds; ++round) {
    Tensor buffer;
    on("gather", [&] { buffer = Tensor::full({size}, round); });
    const std::byte* freed = address_of(buffer);
    stall(Stream::current(), long_stall_us);
    const Tensor seen = raw::clone(buffer);
    buffer = {};
    on("gather", [&] { buffer = Tensor::full({size}, NAN); });
    ASSERT_EQ(address_of(buffer), freed);
    EXPECT_EQ(seen.values(), Floats(size, round));
  }
}

TEST_F(Streams, AReductionWaitsForBothStreamsThatFillItsBuffer) {
  const Tensor gradients = Tensor::zeros({2 * size});
  for (int round = 1; round <= rounds; ++round) {
    for (const char* late : {"compute", "gather"}) {
      raw::fill(gradients, 0);
      synchronize();
      stall(Stream::named(late), long_stall_us);
      on("compute", [&] { raw::fill(raw::slice(gradients, 0, 0, size), round); });
      on("gather", [&] { raw::fill(raw::slice(gradients, 0, size, 2 * size), round); });
      on("reduce", [&] { EXPECT_EQ(raw::clone(gradients).values(), Floats(2 * size, round)) << late; });
    }
  }
}

TEST_F(Streams, AWriterWaitsForEveryEarlierReaderAndWriter) {
  for (int round = 1; round <= rounds; ++round) {
    const Tensor x = Tensor::full({size}, round);
    Tensors seen;
    stall(Stream::named("gather"), long_stall_us);
    for (const char* reader : {"gather", "reduce"}) on(reader, [&] { seen.push_back(raw::clone(x)); });
    raw::fill(x, -1);
    stall(Stream::current(), long_stall_us);
    raw::fill(x, -2);
    on("reduce", [&] { raw::fill(x, -3); });
    synchronize();
    for (const Tensor& copy : seen) EXPECT_EQ(copy.values(), Floats(size, round));
    EXPECT_EQ(x.values(), Floats(size, -3));
  }
}

TEST_F(Streams, RangesOfOneFlatBufferDoNotWaitForEachOther) {
  EXPECT_TRUE(finishes_while_held([](const Hold& hold) {
    const Tensor flat = Tensor::zeros({2 * size + 1});
    const Tensor second = raw::slice(flat, 0, size + 1, 2 * size + 1);
    hold("reduce");
    on("reduce", [&] { raw::fill(raw::slice(flat, 0, 0, size + 1), 1); });
    raw::fill(second, 2);
    EXPECT_EQ(second.values(), Floats(size, 2));
  }));
}

TEST_F(Streams, AReaderWaitsForTheProducingLaunchAndNotForItsStreamsTail) {
  EXPECT_TRUE(finishes_while_held([](const Hold& hold) {
    const Tensor needed = Tensor::zeros({size});
    const Tensor prefetched = Tensor::zeros({size});
    stall(Stream::named("gather"), long_stall_us);
    on("gather", [&] { raw::fill(needed, 1); });
    hold("gather");
    on("gather", [&] { raw::copy(needed, prefetched); });
    EXPECT_EQ(raw::clone(needed).values(), Floats(size, 1));
  }));
}

TEST_F(Streams, ReadingValuesDoesNotWaitForLaterWork) {
  EXPECT_TRUE(finishes_while_held([](const Hold& hold) {
    const Tensor loss = Tensor::full({}, 3, DType::bf16);
    hold("compute");
    EXPECT_EQ(loss.item(), 3);
  }));
}

TEST_F(Streams, ABufferFreedOnOneStreamDoesNotHoldUpAnother) {
  EXPECT_TRUE(finishes_while_held([](const Hold& hold) {
    hold("reduce");
    on("reduce", [] { Tensor::zeros({size}); });
    EXPECT_EQ(Tensor::full({size}, 1).values(), Floats(size, 1));
  }));
}

TEST_F(Streams, AnUploadDoesNotNeedItsSourceAfterwards) {
  stall(Stream::current(), long_stall_us);
  Tensors uploaded;
  for (int i = 0; i < 4; ++i) uploaded.push_back(Tensor::from(Floats(size, i), {size}));
  for (int i = 0; i < 4; ++i) EXPECT_EQ(uploaded[i].values(), Floats(size, i));
}

TEST_F(Streams, ARandomProgramOnThreeStreamsGivesTheSerialResultEagerlyAndInAGraph) {
  settings().stress = true;
  const Tensors flats{Tensor::full({size}, 1), Tensor::full({size}, 2)};
  std::vector<Floats> expected{Floats(size, 1), Floats(size, 2)};
  const auto program = [&](bool launches, bool calculates) {
    std::minstd_rand random(1);
    const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
    for (int i = 0; i < 300; ++i) {
      const StreamScope scope(Stream::named(std::array{"compute", "gather", "reduce"}[below(3)]));
      const int64_t side = below(2);
      const int64_t count = 1 + below(size / 8);
      const int64_t from = below(size - count);
      const int64_t to = below(size - count);
      if (launches) {
        raw::add_to(raw::slice(flats[side], 0, to, to + count),
                    raw::clone(raw::slice(flats[1 - side], 0, from, from + count)));
      }
      for (int64_t n = 0; calculates && n < count; ++n) expected[side][to + n] += expected[1 - side][from + n];
    }
  };
  const Graph graph(default_device(), [&] { program(true, false); });
  for (const bool replays : {false, true, true, false}) {
    if (replays) graph.replay();
    program(!replays, true);
  }
  EXPECT_EQ(flats[0].values(), expected[0]);
  EXPECT_EQ(flats[1].values(), expected[1]);
}

TEST_F(Streams, AnErrorInQueuedWorkIsThrownOnceAtTheNextWait) {
  const Tensor x = Tensor::full({}, 1);
  stall(Stream::current(), long_stall_us);
  EXPECT_TRUE(fails_with("the cause", [&] {
    x.when_ready([](std::span<const float> /*values*/) { fail("the cause"); });
    x.when_ready([](std::span<const float> /*values*/) { fail("a consequence"); });
    synchronize();
  }));
  EXPECT_EQ(raw::clone(x).item(), 1);
}

TEST_F(Streams, ScopesNestAndEachDeviceHasItsOwn) {
  on("gather", [&] {
    on("reduce", [] { EXPECT_EQ(Stream::current().name(), "reduce"); });
    EXPECT_EQ(Stream::current().name(), "gather");
    if (!on_gpu()) return;
    EXPECT_EQ(Stream::current(Device::cpu).name(), "compute");
    const StreamScope host(Stream::named("reduce", Device::cpu));
    EXPECT_EQ(Stream::current().name(), "gather");
  });
  EXPECT_EQ(Stream::current().name(), "compute");
}

using Memory = Streams;

TEST_F(Memory, AHostThatRunsFarAheadNeedsNoMoreOfIt) {
  constexpr int64_t weights = 300'000;
  const Tensor total = Tensor::zeros({weights});
  const auto peak_of = [&](int depth) {
    reset_peak_memory();
    stall(Stream::current(), long_stall_us);
    Tensor next;
    for (int layer = 0; layer <= depth; ++layer) {
      const Tensor gathered = next;
      on("gather", [&] { next = Tensor::full({weights}, layer); });
      if (gathered) raw::add_to(total, raw::clone(gathered));
    }
    return memory_stats().peak;
  };
  const int64_t warm_peak = peak_of(2);
  const int64_t warm_allocations = memory_stats().device_allocations;
  EXPECT_EQ(peak_of(8), warm_peak);
  EXPECT_EQ(peak_of(32), warm_peak);
  EXPECT_EQ(memory_stats().device_allocations, warm_allocations);
  EXPECT_EQ(total.values(), Floats(weights, 1 + 7 * 8 / 2.0 + 31 * 32 / 2.0));
}

TEST_F(Memory, StatisticsFollowTheLastViewOfATensor) {
  reset_peak_memory();
  const int64_t rest = memory_stats().used;
  Tensor view = raw::slice(Tensor::empty({size}), 0, 0, 1);
  Tensor::empty({size}, DType::bf16);
  EXPECT_EQ(memory_stats().used, rest + 4 * size);
  view = {};
  EXPECT_EQ(memory_stats().used, rest);
  EXPECT_EQ(memory_stats().peak, rest + 6 * size);
  EXPECT_GE(memory_stats().reserved, rest + 6 * size);
  reset_peak_memory();
  EXPECT_EQ(memory_stats().peak, rest);
}

TEST_F(Memory, ACallbackMayBeATensorsLastOwnerWhileTheHostWaits) {
  if (on_gpu()) GTEST_SKIP() << "a GPU's callbacks are dropped on the host";
  settings().stress = false;
  const int64_t before = memory_stats().used;
  stall(Stream::current(), long_stall_us);
  Tensor::zeros({}).when_ready([kept = Tensor::zeros({size})](auto /*values*/) {});
  synchronize();
  EXPECT_EQ(memory_stats().used, before);
}

TEST_F(Memory, LiveTensorsNeverOverlapAndFreedNeighboursMerge) {
  settings().exact_allocations = false;
  const StreamScope own_pool(Stream::named("churn"));
  std::minstd_rand random(2);
  std::vector<std::pair<Tensor, Floats>> live(16);
  for (int i = 0; i < 300; ++i) {
    auto& [tensor, values] = live[random() % live.size()];
    ASSERT_TRUE(!tensor || tensor.values() == values) << i;
    values.assign(1 + random() % 9000, static_cast<float>(i));
    tensor = Tensor::full({std::ssize(values)}, i);
  }
  live.clear();
  const int64_t allocations = memory_stats().device_allocations;
  const Tensors whole_segment{Tensor::empty({1 << 18}), Tensor::empty({1 << 18})};
  EXPECT_EQ(memory_stats().device_allocations, allocations);
}

TEST_F(Memory, RunningOutReturnsTheCacheAndIsAnErrorThatCanBeSurvived) {
  const Tensor kept = Tensor::full({size}, 1);
  Tensor::empty({1 << 23});
  const int64_t reserved = memory_stats().reserved;
  EXPECT_TRUE(fails_with("1048576.00 GiB more were needed", [] { Tensor::empty({int64_t{1} << 48}); }));
  EXPECT_LE(memory_stats().reserved, reserved - (4 << 23));
  EXPECT_EQ(raw::clone(kept).values(), Floats(size, 1));
}

TEST_F(Memory, StressModeFillsFreshAndFreedMemoryWithNan) {
  const auto all_nan = [](const Tensor& x) {
    return std::ranges::all_of(x.values(), [](float value) { return std::isnan(value); });
  };
  for (const DType dtype : {DType::f32, DType::bf16}) {
    settings().stress = false;
    Tensor::zeros({size}, dtype);
    settings().stress = true;
    Tensor x = Tensor::empty({size}, dtype);
    EXPECT_TRUE(all_nan(x));
    raw::fill(x, 1);
    const Tensor dangling = Graph::peek(std::exchange(x, {}));
    EXPECT_TRUE(all_nan(dangling));
  }
}

using Tracing = Streams;

TEST_F(Tracing, ShowsEachLaunchWithItsStreamLabelAndTimes) {
  const Tensor x = Tensor::zeros({size});
  const Graph graph(default_device(), [&] { raw::add_to(x, raw::clone(x)); });
  std::string label = "first";
  const Trace trace(default_device(), [&] { return label; });
  stall(Stream::current(), 2000);
  raw::fill(x, 1);
  label = "second";
  on("gather", [&] { raw::clone(x); });
  const Graph unseen(default_device(), [&] { raw::fill(x, 2); });
  graph.replay();

  const std::vector<TraceEvent> events = trace.events();
  std::string seen;
  for (const TraceEvent& event : events) seen += fmt::format("{} {} {}; ", event.name, event.stream, event.label);
  ASSERT_EQ(seen, "stall compute first; fill compute first; copy gather second; graph compute second; ");
  EXPECT_EQ(events[0].start_us, 0);
  EXPECT_GE(events[0].end_us, 1900);
  for (size_t i = 1; i < events.size(); ++i) {
    EXPECT_GE(events[i].start_us, events[i - 1].end_us) << i;
    EXPECT_GE(events[i].end_us, events[i].start_us) << i;
  }
}

TEST_F(Tracing, OnlyOneRunsAtATime) {
  for (int round = 0; round < 2; ++round) {
    const Trace trace;
    EXPECT_TRUE(fails_with("already running", [] { const Trace second; }));
    EXPECT_TRUE(trace.events().empty());
    Tensor::zeros({});
    EXPECT_EQ(trace.events().size(), 1);
  }
}

TEST(Holds, LastUntilTheirTimeHasPassedOrTheyAreAwaited) {
  runtime::Holds holds;
  std::vector<runtime::Ticket> awaited(3);
  holds.add({1, 1}, 8, 300);
  holds.add({1, 2}, 8, 300);
  holds.add({2, 1}, 4, 100);
  EXPECT_EQ(holds.during(250, awaited), 12);
  EXPECT_EQ(holds.during(250, awaited), 8);
  EXPECT_EQ(holds.during(10'000, awaited), 0);

  holds.add({1, 3}, 8, 300);
  awaited[1] = 3;
  EXPECT_EQ(holds.during(100, awaited), 0);
}

}  // namespace
}  // namespace quern::testing
