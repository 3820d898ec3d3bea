#include <algorithm>

#include <quern/trainers/loop.h>
#include <quern/trainers/metrics/reporter.h>
#include <quern/trainers/metrics/timeline.h>

namespace quern::trainers {
namespace {

/// A step is reported while the next one runs, unless something has to happen between the two.
class Loop {
 public:
  explicit Loop(Trainer& trainer)
      : trainer_(trainer), config_(trainer.config()), last_(trainer.dataset().steps), reporter_(trainer) {}

  void run() {
    for (int64_t step = 1; step <= last_; ++step) {
      const dist::StepResult result = is_traced(step) ? trace(step) : trainer_.step(step);
      finish_running();
      running_.emplace(step, result);
      if (step == 1 || step == last_ || is_evaluated(step) || is_traced(step + 1)) finish_running();
    }
    reporter_.conclude();
  }

 private:
  bool is_traced(int64_t step) const { return std::ranges::count(config_.logging.trace_steps, step) > 0; }
  bool is_evaluated(int64_t step) const {
    return trainer_.dataset().validation && (step % config_.eval.interval == 0 || step == last_);
  }
  bool is_logged(int64_t step) const {
    return step % config_.logging.interval == 0 || step == last_ || is_evaluated(step);
  }

  dist::StepResult trace(int64_t step) {
    const dist::World& world = trainer_.world();
    const Timeline timeline(trainer_.model(), world.device());
    dist::StepResult result = trainer_.step(step);
    timeline.write(config_.run.dir / fmt::format("trace-step{}-rank{}.json", step, world.rank()), world.rank());
    return result;
  }

  void finish_running() {
    if (!running_) return;
    const auto [step, result] = *running_;
    running_.reset();
    const dist::StepReport report = result.read();
    reporter_.count(report);
    if (!is_logged(step)) return;
    StepMetrics metrics = reporter_.measure(report);
    if (is_evaluated(step)) metrics.val_loss = trainer_.validation_loss();
    reporter_.log(metrics);
  }

  Trainer& trainer_;
  const Config& config_;
  int64_t last_;
  Reporter reporter_;
  std::optional<std::pair<int64_t, dist::StepResult>> running_;
};

}  // namespace

void run_loop(Trainer& trainer) { Loop(trainer).run(); }

}  // namespace quern::trainers
