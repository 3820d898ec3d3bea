#include <algorithm>

#include <quern/core/graph.h>
#include <quern/core/launch.h>
#include <quern/core/runtime/backend.h>

#include "numerics.h"

namespace quern::testing {
namespace {

using Floats = std::vector<float>;

constexpr int64_t size = 1024;
constexpr double long_stall_us = 20'000;

Tensor doubled(const Tensor& x) {
  Tensor result = raw::clone(x);
  raw::add_to(result, x);
  return result;
}

/// The parameter is stress mode, which finds other faults than a quiet run does.
class Graphs : public StressedTest, public ::testing::WithParamInterface<bool> {  // NOLINT(misc-multiple-inheritance)
 protected:
  void SetUp() override { settings().stress = GetParam(); }

  static Graph capture(const std::function<void()>& body) { return {default_device(), body}; }
};

INSTANTIATE_TEST_SUITE_P(, Graphs, ::testing::Bool(), [](const auto& test) { return test.param ? "stress" : "quiet"; });

TEST_P(Graphs, CaptureRunsNothingAndEachReplayReadsFreshData) {
  const Tensor input = Tensor::full({size}, 100);
  const Tensor total = Tensor::zeros({size});
  Tensor output;
  int host_runs = 0;
  const Graph graph = capture([&] {
    ++host_runs;
    output = doubled(doubled(input));
    raw::add_to(total, output);
  });
  EXPECT_EQ(total.values(), Floats(size, 0));
  for (int step = 1; step <= 10; ++step) {
    raw::copy(Tensor::from(Floats(size, step), {size}), input);
    graph.replay();
    EXPECT_EQ(output.values(), Floats(size, 4 * step));
  }
  EXPECT_EQ(total.values(), Floats(size, 4 * 55));
  EXPECT_EQ(host_runs, 1);
}

TEST_P(Graphs, ASideStreamWhoseFirstActIsAnAllocationJoinsByItself) {
  const Tensor input = Tensor::zeros({size});
  const Tensor total = Tensor::zeros({size});
  const Graph graph = capture([&] {
    const Tensor gradient = doubled(input);
    const StreamScope scope(Stream::named("first used in a capture"));
    const Tensor buffer = Tensor::full({size}, 1);
    raw::add_to(buffer, gradient);
    stall(Stream::current(), 1000);
    raw::add_to(total, buffer);  // nothing on the capturing stream waits for this
  });
  for (int step = 1; step <= 10; ++step) {
    raw::fill(input, step);
    graph.replay();
  }
  EXPECT_EQ(total.values(), Floats(size, 2 * 55 + 10));
}

TEST_P(Graphs, AReplayIsOrderedWithEagerWorkOnStreamsThatItDoesNotUse) {
  const Tensor input = Tensor::zeros({size});
  const Tensor output = Tensor::zeros({size});
  const Graph graph = capture([&] {
    stall(Stream::current(), long_stall_us);
    raw::copy(input, output);
  });
  const auto fill_aside = [&](double value) {
    const StreamScope scope(Stream::named("gather"));
    raw::fill(input, value);
  };
  for (int step = 1; step <= 3; ++step) {
    stall(Stream::named("gather"), 2 * long_stall_us);
    fill_aside(step);
    graph.replay();
    fill_aside(NAN);
    EXPECT_EQ(output.values(), Floats(size, step));
  }
}

TEST_P(Graphs, ReplaysTakeTheirTurnsOnAStreamThatTheyShareFromWhereverTheyStart) {
  const Tensor first = Tensor::full({}, 1);
  const Tensor second = Tensor::full({}, 2);
  Floats order;
  const auto note = [&](std::span<const float> values) { order.push_back(values[0]); };
  const Graph slow = capture([&] { first.when_ready(note); });
  const Graph quick = capture([&] { second.when_ready(note); });
  stall(Stream::named("gather"), long_stall_us);
  for (const auto& [graph, stream] : {std::pair{&slow, "gather"}, {&quick, "reduce"}}) {
    const StreamScope scope(Stream::named(stream));
    graph->replay();
  }
  synchronize();
  EXPECT_EQ(order, (Floats{1, 2}));
}

TEST_P(Graphs, WhatWouldNeedTheHostIsRefusedAndTheDeviceStaysUsable) {
  const Tensor x = Tensor::full({}, 1);
  const Graph other = capture([&] { raw::add_to(x, x); });
  const std::vector<std::pair<const char*, std::function<void()>>> refused{
      {"reading a tensor's values", [&] { x.item(); }},
      {"waiting for the device", [] { synchronize(); }},
      {"making a tensor from host values", [] { Tensor::from({1}, {}); }},
      {"starting another capture", [] { capture([] {}); }},
      {"replaying a graph", [&] { other.replay(); }},
  };
  const int64_t used = memory_stats().used;
  for (const auto& attempt : refused) {
    EXPECT_TRUE(fails_with(fmt::format("{} is not possible while a graph is being captured", attempt.first), [&] {
      capture([&] {
        const StreamScope scope(Stream::named("gather"));
        raw::copy(doubled(x), x);
        attempt.second();
      });
    }));
    EXPECT_FALSE(Graph::capturing());
  }
  EXPECT_EQ(memory_stats().used, used);
  other.replay();
  EXPECT_EQ(x.item(), 2);
}

TEST_P(Graphs, ItsMemoryIsNotHandedOutWhileItLives) {
  const Tensor output = Tensor::zeros({size});
  Tensor dropped_during = Tensor::full({size}, 1);
  Tensor dropped_after = Tensor::full({size}, 10);
  const Graph graph = capture([&] {
    raw::copy(doubled(std::exchange(dropped_during, {})), output);
    raw::add_to(output, doubled(doubled(dropped_after)));
  });
  dropped_after = {};

  Tensors bystanders;
  const Graph second = capture([&] { bystanders.push_back(doubled(Tensor::full({size}, 3.5))); });
  second.replay();
  for (int i = 0; i < 64; ++i) bystanders.push_back(Tensor::full({size}, 7));
  for (int step = 0; step < 3; ++step) {
    graph.replay();
    EXPECT_EQ(output.values(), Floats(size, 42));
  }
  for (const Tensor& bystander : bystanders) ASSERT_EQ(bystander.values(), Floats(size, 7));
}

TEST_P(Graphs, ItsMemoryIsReusedOnceItIsGoneEvenWithAReplayStillQueued) {
  constexpr int64_t large = 3'000'000;
  const Tensor output = Tensor::zeros({size});
  int64_t warm_allocations = 0;
  for (int round = 1; round <= 5; ++round) {
    if (round == 2) warm_allocations = memory_stats().device_allocations;
    capture([&] {
      const Tensor temporary = Tensor::full({large}, round);
      stall(Stream::current(), long_stall_us);
      raw::copy(raw::slice(temporary, 0, 0, size), output);
    }).replay();
    const Tensor successor = Tensor::empty({large});
    const StreamScope scope(Stream::named("gather"));
    raw::fill(successor, NAN);
    EXPECT_EQ(output.values(), Floats(size, round));
  }
  EXPECT_EQ(memory_stats().device_allocations, warm_allocations);
}

TEST_P(Graphs, ACallbackFiresOnEveryReplayWithThatReplaysValues) {
  const Tensor x = Tensor::full({}, 1, DType::bf16);
  Floats seen;
  const Graph graph = capture([&] {
    raw::add_to(x, x);
    x.when_ready([&](std::span<const float> values) { seen.push_back(values[0]); });
  });
  for (int step = 0; step < 4; ++step) graph.replay();
  synchronize();
  EXPECT_EQ(seen, (Floats{2, 4, 8, 16}));
}

TEST_P(Graphs, HostCodeAtACutRunsOnEveryReplayAndSeesAllStreamsWork) {
  const Tensor input = Tensor::zeros({});
  Tensor output;
  Floats seen;
  const Graph graph = capture([&] {
    Graph::cut([&] { seen.push_back(0); });
    const StreamScope scope(Stream::named("gather"));
    stall(Stream::current(), 1000);
    Tensor middle = doubled(input);
    Graph::cut([&, view = Graph::peek(middle)] { seen.push_back(doubled(view).item()); });
    middle = doubled(middle);
    output = doubled(middle);  // takes the memory that the cut saw
  });
  EXPECT_EQ(graph.pieces(), 3);
  EXPECT_TRUE(seen.empty());
  for (int step = 1; step <= 3; ++step) {
    raw::fill(input, step);
    graph.replay();
    EXPECT_EQ(output.item(), 8 * step);
  }
  EXPECT_EQ(seen, (Floats{0, 4, 0, 8, 0, 12}));
  EXPECT_TRUE(fails_with("nothing is being captured", [] { Graph::cut([] {}); }));
}

TEST_P(Graphs, TheEpochChangesAtEachEdgeOfACaptureAndOnEachReplay) {
  std::vector<int64_t> epochs{Graph::epoch()};
  const Graph graph = capture([&] { epochs.push_back(Graph::epoch()); });
  epochs.push_back(Graph::epoch());
  graph.replay();
  epochs.push_back(Graph::epoch());
  EXPECT_EQ(std::ranges::adjacent_find(epochs, std::greater_equal()), epochs.end());
}

TEST(CpuCapture, RefusesAStreamThatIsNotForkedOrNotJoinedAsCudaDoes) {
  const auto backend = runtime::make_cpu_backend();
  const auto origin = backend->make_queue(/*urgent=*/false);
  const auto side = backend->make_queue(/*urgent=*/true);
  const auto capture = [&](bool fork, runtime::Ticket joined) {
    backend->begin_capture(*origin);
    origin->signal(1);
    if (fork) side->wait(*origin, 1);
    for (const runtime::Ticket ticket : {1, 2}) {
      side->run([] {});
      side->signal(ticket);
    }
    origin->wait(*side, joined);
    backend->end_capture(*origin);
  };
  EXPECT_TRUE(fails_with("without being forked", [&] { capture(false, 2); }));
  EXPECT_TRUE(fails_with("not joined", [&] { capture(true, 1); }));
  EXPECT_NO_THROW(capture(true, 2));
}

}  // namespace
}  // namespace quern::testing
