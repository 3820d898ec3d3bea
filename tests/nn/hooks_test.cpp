#include <quern/core/graph.h>
#include <quern/core/profiler_range.h>
#include <quern/nn/module.h>

#include "numerics.h"

namespace quern::testing {
namespace {

using Floats = std::vector<float>;
using Forward = std::function<Tensor(const Tensor&)>;
using Point = nn::Hooks::Hook nn::Hooks::*;

constexpr std::array<Point, 4> points{&nn::Hooks::pre_forward, &nn::Hooks::post_forward, &nn::Hooks::pre_backward,
                                      &nn::Hooks::post_backward};

/// Multiplies by its one weight, unless it is given something else to do.
class Node final : public nn::Module {
 public:
  explicit Node(double value) : weight(add_parameter("weight", {}, nn::Init::constant(value))) {}

  nn::Parameter weight;
  Forward body = [this](const Tensor& x) { return x * weight; };

 private:
  Tensor forward(const Tensor& x) override { return body(x); }
};

nn::Hooks only(Point point, nn::Hooks::Hook hook) {
  nn::Hooks hooks;
  hooks.*point = std::move(hook);
  return hooks;
}

/// The root, r, computes 2 * c(b(a(x))), and its children multiply by 3, 5 and 7.
class Hooks : public StressedTest {
 protected:
  Hooks() {
    root.body = [this](const Tensor& input) { return c(b(a(input))) * root.weight; };
  }

  /// Writes "name(" and ")" for forward, and "name[" and "]" for backward. A failed call's post hook adds "!".
  nn::HookHandle log_as(nn::ModuleBase& module, const std::string& name, bool outermost = false) {
    const auto pre = [this, name](char bracket) {
      return [this, name, bracket](nn::Call& call) {
        log += name + bracket;
        call.state = name;
      };
    };
    const auto post = [this, name](const char* bracket) {
      return [this, name, bracket](nn::Call& call) {
        EXPECT_EQ(std::any_cast<std::string>(call.state), name);
        log += std::string(call.failed ? "!" : "") + bracket;
      };
    };
    return module.add_hooks({pre('('), post(")"), pre('['), post("]"), false, true, outermost});
  }

  void log_all() {
    for (nn::ModuleBase* module : root.modules()) log_as(*module, module->parent() ? module->path() : "r");
  }

  std::string run() {
    if (!root.store()) nn::initialize(root);
    log.clear();
    backward(root(x));
    return log;
  }

  Pass pass;
  PassScope scope{pass};
  Node root{2};
  Node& a = root.add<Node>("a", 3);
  Node& b = root.add<Node>("b", 5);
  Node& c = root.add<Node>("c", 7);
  Tensor x = variable(Tensor::full({}, 1));
  std::string log;
};

constexpr const char* whole_pass = "r(a()b()c())r[c[]b[]a[]]";

TEST_F(Hooks, FireOncePerCallAndNestLikeTheModules) {
  log_all();
  for (int step = 0; step < 3; ++step) EXPECT_EQ(run(), whole_pass);
  EXPECT_EQ(gradient(x).item(), 3 * 210);
  EXPECT_EQ(root.weight.full_gradient().item(), 3 * 105);
}

TEST_F(Hooks, OnOneModuleNestInTheOrderOfAdding) {
  log_as(b, "1");
  log_as(b, "2");
  log_as(b, "0", /*outermost=*/true);
  EXPECT_EQ(run(), "0(1(2()))0[1[2[]]]");
}

TEST_F(Hooks, PostBackwardFollowsTheCallsLastGradientAlsoWhenTheInputIsTokenIds) {
  x = Tensor::from_ints({0, 0, 0}, {3});
  a.body = [&](const Tensor& ids) { return sum(take_rows(reshape(a.weight, {1, 1}), ids)); };
  Floats seen;
  const auto look = [&](nn::Call& /*call*/) { seen.push_back(a.weight.full_gradient().item()); };
  a.add_hooks({.pre_backward = look, .post_backward = look});
  log_all();
  EXPECT_EQ(run(), whole_pass);
  EXPECT_EQ(seen, (Floats{0, 210}));
}

TEST_F(Hooks, FrozenModulesGetBothBackwardHooksFirstInTheMiddleAndLast) {
  x = detach(x);
  nn::freeze(root, "[abc].*");
  root.body = [&](const Tensor& input) { return c(b(a(input) * root.weight)); };
  log_all();
  nn::annotate_with_nvtx(root);
  EXPECT_EQ(run(), whole_pass);
  EXPECT_EQ(root.weight.full_gradient().item(), 105);
  EXPECT_EQ(ProfilerRange::open_count(), 0);
}

TEST_F(Hooks, AnUnusedResultStillGetsThemAndAnUncalledModuleDoesNot) {
  root.body = [&](const Tensor& input) {
    a(input);
    return c(input);
  };
  a.add_hooks({.pre_backward = [](nn::Call& call) { EXPECT_FALSE(call.outputs.at(0)); }});
  log_all();
  EXPECT_EQ(run(), "r(a()c())r[c[]a[]]");
  EXPECT_EQ(a.weight.full_gradient().item(), 0);
}

TEST_F(Hooks, EachCallOfATwiceCalledModuleHasItsOwnStateAndGradients) {
  root.body = [&](const Tensor& input) {
    const Tensor once = a(input);
    return a(once) * 10 + once + input;
  };
  a.add_hooks({.pre_forward = [](nn::Call& call) { call.state = call.inputs[0].item(); },
               .pre_backward = [&](nn::Call& call) { log += fmt::format("dy={} ", call.outputs[0].item()); },
               .post_backward =
                   [&](nn::Call& call) {
                     log += fmt::format("dx={} x={} {}; ", call.inputs[0].item(), std::any_cast<float>(call.state),
                                        call.repeated ? "repeated" : "first");
                   }});
  for (int step = 0; step < 2; ++step) EXPECT_EQ(run(), "dy=10 dx=30 x=3 repeated; dy=31 dx=93 x=1 first; ");
  EXPECT_EQ(gradient(x).item(), 2 * 94);
}

TEST_F(Hooks, EachOfTheFourCanReplaceItsValues) {
  nn::initialize(root);
  // The loss, and then the gradients of the weights before, in and after the hooked module.
  const std::array<Floats, 4> expected{
      {{2100, 700, 420, 300}, {2100, 700, 420, 300}, {210, 700, 420, 30}, {210, 700, 42, 30}}};
  for (size_t i = 0; i < points.size(); ++i) {
    const nn::HookHandle handle = b.add_hooks(only(points[i], [i](nn::Call& call) {
      Tensor& value = (i == 0 || i == 3 ? call.inputs : call.outputs).at(0);
      value = value * 10;
    }));
    const Tensor loss = root(x);
    backward(loss);
    Floats seen{loss.item()};
    for (const Node* node : {&a, &b, &c}) {
      seen.push_back(node->weight.full_gradient().item());
      node->weight.clear_gradient();
    }
    EXPECT_EQ(seen, expected[i]) << i;
    handle.remove();
  }
  b.add_hooks({.post_forward = [](nn::Call& call) { call.outputs.clear(); }});
  EXPECT_TRUE(fails_with("a hook on b changed the number of tensors", [&] { root(x); }));
}

TEST_F(Hooks, RemovingOrAddingThemInMidPassBreaksNoPair) {
  const nn::HookHandle handle = log_as(root, "r");
  const nn::HookHandle meddler = a.add_hooks({.pre_forward = [&](nn::Call& /*call*/) {
    handle.remove();
    meddler.remove();
    log_as(a, "a");
  }});
  EXPECT_EQ(run(), "r()");
  handle.remove();
  EXPECT_EQ(run(), "a()a[]");
}

TEST_F(Hooks, KnowThePhaseAndTheirOwnCallsMicrobatch) {
  nn::initialize(root);
  const auto note = [&](const char* point) {
    return [&, point](nn::Call& call) {
      const char* phase = std::array{"train", "eval", "again"}[static_cast<int>(call.phase)];
      log += fmt::format("{}:{}{}{} ", point, phase, call.microbatch.index, call.recorded ? "+" : "");
      EXPECT_EQ(current_pass().microbatch.index, call.microbatch.index);
    };
  };
  b.add_hooks({.pre_forward = note("f"), .post_backward = note("b")});
  Tensors losses;
  for (int index = 0; index < 2; ++index) {
    const MicrobatchScope microbatch(index, 2);
    root.set_recompute(index == 1);
    losses.push_back(root(x));
  }
  for (const Tensor& loss : losses) backward(loss);
  const Evaluation evaluation;
  root(x);
  EXPECT_EQ(log, "f:train0+ f:train1 b:train0+ f:again1+ b:again1+ f:eval0 ");
}

TEST_F(Hooks, OfARecomputedModuleFireOnceAndItsChildrensTwice) {
  log_all();
  root.set_recompute(true);
  EXPECT_EQ(run(), "r(a()b()c())r[a()b()c()c[]b[]a[]]");
  EXPECT_EQ(gradient(x).item(), 210);
}

TEST_F(Hooks, StayPairedWhenOneThrowsAndTheModelIsUsableAfterwards) {
  log_all();
  nn::annotate_with_nvtx(root);
  run();
  const int64_t rest = memory_stats().used;
  const std::array expected{"r(a()b(!)!)", "r(a()b(!)!)", "r(a()b()c())r[c[]b[!]!]", "r(a()b()c())r[c[]b[!]!]"};
  for (size_t i = 0; i < points.size(); ++i) {
    const nn::HookHandle handle = b.add_hooks(only(points[i], [](nn::Call& /*call*/) { fail("the cause"); }));
    EXPECT_TRUE(fails_with("the cause", [&] { run(); }));
    EXPECT_EQ(log, expected[i]) << i;
    EXPECT_EQ(ProfilerRange::open_count(), 0);
    EXPECT_EQ(memory_stats().used, rest);
    handle.remove();
    clear_gradient(x);
    EXPECT_EQ(run(), whole_pass);
    EXPECT_EQ(gradient(x).item(), 210);
  }
}

TEST_F(Hooks, StayPairedWhenAForwardABackwardOrARecomputationThrows) {
  log_all();
  nn::annotate_with_nvtx(root);
  b.add_hooks({.post_forward = [](nn::Call& call) { require(!call.failed, "a consequence"); }});
  const auto expect_failure = [&](const Forward& body, const char* expected) {
    const Override broken(b.body, body);
    EXPECT_TRUE(fails_with("the cause", [&] { run(); }));
    EXPECT_EQ(log, expected);
    EXPECT_EQ(ProfilerRange::open_count(), 0);
  };
  expect_failure([](const Tensor& /*input*/) -> Tensor { fail("the cause"); }, "r(a()b(!)!)");
  const auto throwing = [](const Tensor& /*dy*/, Slots /*dx*/) { fail("the cause"); };
  expect_failure([&](const Tensor& input) { return record("op", {input}, input, throwing); },
                 "r(a()b()c())r[c[]b[!]!]");
  root.set_recompute(true);
  expect_failure(
      [](const Tensor& input) {
        require(!current_pass().recomputing, "the cause");
        return input;
      },
      "r(a()b()c())r[a()b(!)!]");
  root.set_recompute(false);
  EXPECT_EQ(run(), whole_pass);
  EXPECT_EQ(gradient(x).item(), 210);
}

TEST_F(Hooks, NvtxRangesAreOpenDuringACallAndOnlyThen) {
  std::vector<int64_t> open;
  const auto count = [&](nn::Call& /*call*/) { open.push_back(ProfilerRange::open_count()); };
  b.add_hooks({count, count, count, count});
  nn::annotate_with_nvtx(root);
  nn::initialize(root);
  const Tensor loss = root(x);
  EXPECT_EQ(ProfilerRange::open_count(), 0);
  backward(loss);
  EXPECT_EQ(ProfilerRange::open_count(), 0);
  EXPECT_EQ(open, std::vector<int64_t>(4, 2));
}

TEST_F(Hooks, NotDeclaredCapturableRunOnEveryReplayWithFreshValues) {
  nn::initialize(root);
  Floats seen;
  const auto look = [&](nn::CallTensors nn::Call::* side) {
    return [&seen, side](nn::Call& call) { seen.push_back((call.*side)[0].item()); };
  };
  b.add_hooks({look(&nn::Call::inputs), look(&nn::Call::outputs), look(&nn::Call::outputs), look(&nn::Call::inputs)});
  nn::annotate_with_nvtx(root);
  const Graph graph(default_device(), [&] { backward(root(x) * detach(x)); });
  EXPECT_EQ(graph.pieces(), 5);
  for (const double value : {1, 10}) {
    raw::fill(x, value);
    graph.replay();
  }
  EXPECT_EQ(seen, (Floats{3, 15, 14, 70, 30, 150, 140, 700}));
  EXPECT_EQ(gradient(x).item(), 210 + 2100);
}

TEST_F(Hooks, RemovedAfterACaptureStopFiringInItsReplaysAndBreakNoPair) {
  nn::initialize(root);
  const nn::HookHandle outer = log_as(root, "r");
  const nn::HookHandle inner = a.add_hooks({.post_forward = [&](nn::Call& /*call*/) {
    log += "a";
    outer.remove();
    inner.remove();
  }});
  const Graph graph(default_device(), [&] { backward(root(x)); });
  for (int step = 0; step < 2; ++step) graph.replay();
  EXPECT_EQ(log, "r(a)");
}

TEST_F(Hooks, StayPairedWhenOneThrowsBetweenThePiecesOfAGraph) {
  nn::initialize(root);
  log_as(root, "r");
  bool throws = true;
  a.add_hooks({.pre_forward = [&](nn::Call& /*call*/) { require(!throws, "the cause"); }});
  const Graph graph(default_device(), [&] { backward(root(x)); });
  EXPECT_TRUE(fails_with("the cause", [&] { graph.replay(); }));
  throws = false;
  graph.replay();
  EXPECT_EQ(log, "r(!)r()r[]");
  EXPECT_EQ(gradient(x).item(), 210);
}

TEST_F(Hooks, ReplaceValuesInAGraphOnlyIfDeclaredCapturable) {
  nn::initialize(root);
  nn::Hooks hooks{.post_forward = [](nn::Call& call) { call.outputs[0] = call.outputs[0] * 10; }};
  Tensor y;
  const auto replay = [&] { Graph(default_device(), [&] { y = root(x); }).replay(); };
  const nn::HookHandle undeclared = b.add_hooks(hooks);
  EXPECT_TRUE(fails_with("a hook on b replaced a tensor between two pieces", replay));
  undeclared.remove();
  hooks.capturable = true;
  b.add_hooks(hooks);
  replay();
  EXPECT_EQ(y.item(), 2100);
}

TEST_F(Hooks, DestroyingAModuleThatIsStillToBeCalledIsAnError) {
  auto node = std::make_unique<Node>(2);
  nn::initialize(*node);
  node->set_recompute(true);
  const Tensor recomputed = (*node)(x);
  node->set_recompute(false);
  const nn::HookHandle handle = log_as(*node, "n");
  const Tensor hooked = (*node)(x);
  const Graph graph(default_device(), [&] { (*node)(x); });
  node.reset();
  EXPECT_TRUE(fails_with("a module was destroyed", [&] { backward(recomputed); }));
  EXPECT_TRUE(fails_with("a module was destroyed", [&] { backward(hooked); }));
  EXPECT_TRUE(fails_with("a module was destroyed", [&] { graph.replay(); }));
  handle.remove();
  EXPECT_EQ(log, "n()");
}

}  // namespace
}  // namespace quern::testing
