#include <algorithm>
#include <future>

#include <quern/dist/comm/channel.h>
#include <quern/trainers/interruptions.h>
#include <quern/trainers/loop.h>
#include <quern/trainers/metrics/pool.h>
#include <quern/trainers/metrics/reporter.h>
#include <quern/trainers/metrics/summary.h>
#include <quern/trainers/metrics/timeline.h>

namespace quern::trainers {
namespace {

/// A step that has been queued. The host may notice its end only a step later, so the device says when that was.
struct Running {
  Running(int64_t number, dist::StepResult queued, bool is_timed) : step(number), result(std::move(queued)) {
    if (!is_timed) return;
    const auto promise = std::make_shared<std::promise<Reporter::Clock::time_point>>();
    ended = promise->get_future();
    result.when_done([promise] { promise->set_value(Reporter::Clock::now()); });
  }

  int64_t step;
  dist::StepResult result;
  std::future<Reporter::Clock::time_point> ended;
};

/// A step is reported while the next one runs, unless something has to happen between the two.
class Loop {
 public:
  Loop(Trainer& trainer, Saves& saves, const Standing& standing, const Callbacks& callbacks)
      : trainer_(trainer),
        saves_(saves),
        callbacks_(callbacks),
        config_(trainer.config()),
        first_(standing.latest.step + 1),
        last_(trainer.dataset().steps),
        standing_(standing),
        reporter_(trainer, standing),
        interruptions_(config_, trainer.world(), saves.checkpointer()) {}

  bool run() {
    if (first_ > 1) {
      const char* state = is_finished() ? "this run is already finished, at" : "resuming from";
      reporter_.note(fmt::format("{} step {}", state, first_ - 1));
    }
    note_missed_traces();
    if (!is_finished()) saves_.checkpointer().prepare();
    if (callbacks_.on_start) callbacks_.on_start(trainer_, first_ - 1);
    if (standing_.evaluation_due) close_step(/*is_saved=*/true);
    for (int64_t step = first_; step <= last_ && !interruptions_.must_stop(); ++step) {
      Running next(step, is_traced(step) ? trace(step) : trainer_.step(step), is_logged(step) || is_evaluated(step));
      finish_running();
      running_ = std::move(next);
      if (!is_traced(step)) note_graphs(step);
      interruptions_.poll(/*has_trained=*/true);
      if (step == first_ || is_saved(step) || is_evaluated(step) || is_traced(step + 1) || is_called_back(step))
        finish_running();
    }
    saves_.checkpointer().wait();
    if (is_finished()) {
      reporter_.conclude();
    } else {
      reporter_.note(fmt::format("stopped by {}, and saved step {}; the same command resumes", interruptions_.cause(),
                                 standing_.latest.step));
    }
    return is_finished();
  }

 private:
  bool is_finished() const { return standing_.latest.step >= last_ && !standing_.evaluation_due; }
  bool is_traced(int64_t step) const { return std::ranges::contains(config_.logging.trace_steps, step); }
  bool is_evaluated(int64_t step) const {
    return trainer_.dataset().validation && (step % config_.eval.interval == 0 || step == last_);
  }
  bool is_logged(int64_t step) const {
    return step % config_.logging.interval == 0 || step == last_ || standing_.evaluation_due;
  }
  bool is_called_back(int64_t step) const { return callbacks_.on_log && is_logged(step); }
  bool is_saved(int64_t step) const {
    return step % config_.checkpoint.interval == 0 || step == last_ || interruptions_.must_save();
  }

  dist::StepResult trace(int64_t step) {
    const dist::World& world = trainer_.world();
    const Timeline timeline(trainer_.model(), world.device());
    dist::StepResult result = trainer_.step(step);
    timeline.write(trace_file(step), world.rank());
    return result;
  }

  std::filesystem::path trace_file(int64_t step) const {
    return config_.run.dir / fmt::format("trace-step{}-rank{}.json", step, trainer_.world().rank());
  }

  void note_missed_traces() {
    for (const int64_t step : config_.logging.trace_steps) {
      if ((step < first_ || step > last_) && !exists(trace_file(step)))
        reporter_.note(fmt::format("step {} will not be traced, since this job does not run it", step));
    }
  }

  /// Hooks, and what a step shows, can change what the summary said.
  void note_graphs(int64_t step) {
    const dist::GraphChoice& choice = trainer_.graph_choice();
    if (std::exchange(graph_mode_, choice.mode) != choice.mode)
      reporter_.note(fmt::format("from step {}: {}", step, describe(choice)));
  }

  void finish_running() {
    if (!running_) return;
    auto [step, result, ended] = *std::exchange(running_, std::nullopt);
    const dist::StepReport report = result.read();
    reporter_.count(report);
    standing_.latest = reporter_.measure(report, ended.valid() ? ended.get() : Reporter::Clock::now());
    standing_.evaluation_due = is_evaluated(step);
    if (is_called_back(step)) standing_.latest.own = pool_metrics(callbacks_.on_log(trainer_, step), trainer_.world());
    close_step(is_saved(step));
  }

  /// Evaluates, logs and saves the latest step, as far as those are due. A stop cuts an evaluation short, and leaves
  /// it and the step's record to the job that resumes.
  void close_step(bool is_saved) {
    StepMetrics& metrics = standing_.latest;
    const bool logged = is_logged(metrics.step);
    if (standing_.evaluation_due) {
      metrics.val_loss = trainer_.validation_loss([&] {
        interruptions_.poll(/*has_trained=*/metrics.step >= first_);
        return interruptions_.must_stop();
      });
      standing_.evaluation_due = interruptions_.must_stop();
    }
    if (logged && !standing_.evaluation_due) reporter_.log(metrics);
    standing_.best = reporter_.best();
    const bool is_best = config_.checkpoint.keep_best && standing_.best.step == metrics.step;
    if (!is_saved && !is_best && !interruptions_.must_save()) return;
    saves_.save(standing_);
    interruptions_.restart_clock();
  }

  Trainer& trainer_;
  Saves& saves_;
  const Callbacks& callbacks_;
  const Config& config_;
  int64_t first_;
  int64_t last_;
  Standing standing_;
  Reporter reporter_;
  Interruptions interruptions_;
  std::optional<Running> running_;
  dist::GraphMode graph_mode_ = trainer_.graph_choice().mode;
};

}  // namespace

bool run_loop(Trainer& trainer, Saves& saves, const Standing& standing, const Callbacks& callbacks) {
  try {
    return Loop(trainer, saves, standing, callbacks).run();
  } catch (const dist::Agreed&) {
    saves.checkpointer().wait();  // all ranks are here, so a save under way can end
    throw;
  }
}

}  // namespace quern::trainers
