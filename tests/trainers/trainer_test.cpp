// The parts of a run that only a program of one's own can reach.
#include <cmath>

#include <quern/trainers/commands/commands.h>
#include <quern/trainers/metrics/reporter.h>

#include "scratch_folder.h"

namespace quern::trainers {
namespace {

class TrainerTest : public InScratchFolder {
 protected:
  TrainerTest() {
    write("a.txt", "the mill turns");
    write("run.yaml", base_yaml);
  }

  std::vector<std::string> words{
      "run.yaml", "run={dir: ., device: cpu}", "data.validation=a.txt",
      "model={num_hidden_layers: 1, hidden_size: 16, intermediate_size: 16, num_attention_heads: 1}"};
  dist::World world = dist::alone(Device::cpu);
};

TEST_F(TrainerTest, EvalRunsTheHooksThatACallbackAdds) {
  int calls = 0;
  const auto add_hook = [&](Trainer& trainer, int64_t /*step*/) {
    trainer.model().blocks().front()->add_hooks({.post_forward = [&](nn::Call&) { ++calls; }});
  };
  evaluate(words, {.on_start = add_hook}, world);
  EXPECT_GT(calls, 0);
}

TEST_F(TrainerTest, AValidationLossThatIsNotFiniteIsNeverTheBest) {
  const Trainer trainer(check_setup(words, world), world);
  Reporter reporter(trainer, {});
  for (int64_t step = 1; const double loss : std::vector<double>{NAN, 3, 2, NAN, 4})
    reporter.log({.step = step++, .val_loss = loss});
  EXPECT_EQ(reporter.best().step, 3);
}

TEST_F(TrainerTest, AStepIsTimedFromTheEndOfTheOneBeforeHoweverLateItIsNoticed) {
  const Trainer trainer(check_setup(words, world), world);
  Reporter reporter(trainer, {});
  const auto step_ms = [&](std::chrono::milliseconds end) {
    reporter.count({});
    const StepMetrics metrics = reporter.measure({.update = {.step = end.count()}}, Reporter::Clock::time_point(end));
    reporter.log(metrics);
    return metrics.step_ms;
  };
  step_ms(std::chrono::milliseconds(100));
  EXPECT_DOUBLE_EQ(step_ms(std::chrono::milliseconds(350)), 250);
}

TEST_F(TrainerTest, AnAuxiliaryLossIsLoggedWithoutExpertsToo) {
  const Trainer trainer(check_setup(words, world), world);
  Reporter reporter(trainer, {});
  EXPECT_EQ(reporter.measure({.auxiliary_loss = 0.5}, Reporter::Clock::now()).aux_loss, 0.5);
  EXPECT_EQ(reporter.measure({}, Reporter::Clock::now()).aux_loss, std::nullopt);
}

}  // namespace
}  // namespace quern::trainers
