#include <algorithm>
#include <cmath>
#include <limits>

#include <quern/core/raw.h>
#include <quern/core/trace.h>

#include "rig.h"

namespace quern::testing {
namespace {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

constexpr double tolerance = 1e-4;

/// Ranks above 0 print only their failures.
class FailurePrinter final : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& test) override { test_ = test.name(); }
  void OnTestPartResult(const ::testing::TestPartResult& result) override {
    if (result.failed())
      fmt::print(stderr, "rank {}, {}, line {}: {}\n", job().rank(), test_, result.line_number(), result.message());
  }

  std::string test_;
};

class Job final : public ::testing::Environment {
 public:
  std::optional<dist::World> world;

 private:
  void SetUp() override {
    settings().deterministic = true;
    if (world.emplace(dist::init()).rank() == 0) return;
    auto& listeners = ::testing::UnitTest::GetInstance()->listeners();
    delete listeners.Release(listeners.default_result_printer());
    listeners.Append(new FailurePrinter);
  }
  void TearDown() override { world.reset(); }
};

const auto* const environment = static_cast<Job*>(::testing::AddGlobalTestEnvironment(new Job));

std::vector<float> figures_of(const dist::StepReport& report) {
  const std::vector<double> figures{report.loss,
                                    report.auxiliary_loss,
                                    report.max_load.value_or(0),
                                    report.update.grad_norm,
                                    report.update.lr,
                                    static_cast<double>(report.update.step)};
  return {figures.begin(), figures.end()};
}

AssertionResult reports_agree(const Outcome& actual, const Outcome& expected, double within) {
  if (actual.reports.size() != expected.reports.size()) return AssertionFailure() << "the numbers of steps differ";
  for (size_t step = 0; step < expected.reports.size(); ++step) {
    const std::vector<float> got = figures_of(actual.reports[step]);
    const std::vector<float> want = figures_of(expected.reports[step]);
    for (size_t i = 0; i < want.size(); ++i) {
      if (!close({&got[i], 1}, {&want[i], 1}, within)) {
        return AssertionFailure() << fmt::format("figure {} of step {} is {}, not {}", i, step + 1, got[i], want[i]);
      }
    }
  }
  return AssertionSuccess();
}

}  // namespace

const dist::World& job() { return environment->world.value(); }

Training::Training(const dist::World& world, const MakeModel& make_model, const Recipe& recipe)
    : stress(settings().stress, settings().stress || recipe.stress),
      model(make_model()),
      layout(dist::fully_shard(*model, world, recipe.shard)) {
  for (nn::ModuleBase* block : model->blocks()) block->set_recompute(recipe.recompute);
  if (recipe.adamw) {
    optimizer = std::make_unique<nn::AdamW>(model->parameters(), *recipe.adamw);
  } else {
    optimizer = std::make_unique<nn::Sgd>(model->parameters(), recipe.sgd);
  }
  step = std::make_unique<dist::Step>(*model, *optimizer, recipe.step);
}

nn::Batch Training::share_of(const nn::Batch& whole) const {
  const int64_t rows = whole.inputs.size(0) / layout->mesh().size(dist::Mesh::data_axes());
  const int64_t first = rows * layout->mesh().index(dist::Mesh::data_axes());
  return whole.map(
      [&](const Tensor& x) { return raw::move_to(raw::slice(x, 0, first, first + rows), default_device()); });
}

Weights weights_of(nn::ModuleBase& model) {
  Weights weights;
  for (const nn::Parameter& parameter : model.parameters()) weights[parameter.name()] = parameter.full().values();
  return weights;
}

Weights gradients_of(nn::ModuleBase& model) {
  Weights gradients;
  for (const nn::Parameter& parameter : model.parameters()) {
    if (parameter.trainable()) gradients[parameter.name()] = parameter.full_gradient().values();
  }
  return gradients;
}

Outcome train(const dist::World& world, const MakeModel& make_model, const MakeBatch& make_batch,
              const Recipe& recipe) {
  Training training(world, make_model, recipe);
  Outcome outcome{.first = weights_of(*training.model)};
  std::vector<dist::StepResult> results;
  for (int64_t step = 1; step <= recipe.steps; ++step)
    results.push_back((*training.step)(training.share_of(make_batch(step))));
  for (const dist::StepResult& result : results) outcome.reports.push_back(result.read());
  outcome.last = weights_of(*training.model);
  return outcome;
}

Outcome reference(const MakeModel& make_model, const MakeBatch& make_batch, const Recipe& recipe) {
  return train(dist::alone(), make_model, make_batch,
               {.steps = recipe.steps, .sgd = recipe.sgd, .adamw = recipe.adamw});
}

AssertionResult matches(const Weights& actual, const Weights& expected) {
  if (actual.size() != expected.size()) return AssertionFailure() << "the numbers of tensors differ";
  for (const auto& [name, values] : expected) {
    if (AssertionResult result = close(actual.at(name), values, tolerance); !result) return result << " for " << name;
  }
  return AssertionSuccess();
}

AssertionResult matches(const Outcome& actual, const Outcome& expected) {
  if (actual.first != expected.first) return AssertionFailure() << "the first weights differ";
  if (expected.last == expected.first) return AssertionFailure() << "the reference has not moved";
  for (const auto& [name, first] : expected.first) {
    const double rounding = std::numeric_limits<float>::epsilon() * magnitude(first);
    AssertionResult result =
        close(difference(actual.last.at(name), first), difference(expected.last.at(name), first), tolerance, rounding);
    if (!result) return result << " for the update of " << name;
  }
  return reports_agree(actual, expected, tolerance);
}

AssertionResult identical(const Outcome& actual, const Outcome& expected) {
  for (const auto& [name, values] : expected.last) {
    if (AssertionResult result = close(actual.last.at(name), values, 0); !result) return result << " for " << name;
  }
  return reports_agree(actual, expected, 0);
}

int64_t count_launches(std::string_view name, const std::function<void()>& work) {
  const Trace trace;
  work();
  return std::ranges::count(trace.events(), name, &TraceEvent::name);
}

}  // namespace quern::testing
