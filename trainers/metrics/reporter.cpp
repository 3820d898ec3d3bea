#include <array>
#include <cmath>

#include <quern/trainers/metrics/reporter.h>

namespace quern::trainers {
namespace {

/// Dense bf16, from NVIDIA's data sheets. The first name that matches counts.
std::optional<double> peak_flops(Device device, DType dtype) {
  constexpr std::array<std::pair<std::string_view, double>, 8> cards{{{"H100 PCIe", 756e12},
                                                                      {"H100 NVL", 835e12},
                                                                      {"H200 NVL", 835e12},
                                                                      {"H100", 989e12},
                                                                      {"H200", 989e12},
                                                                      {"A100", 312e12},
                                                                      {"GB200", 2500e12},
                                                                      {"B200", 2250e12}}};
  if (device != Device::cuda || dtype != DType::bf16) return std::nullopt;
  for (const std::string name = device_name(device); const auto& [card, flops] : cards) {
    if (name.contains(card)) return flops;
  }
  return std::nullopt;
}

}  // namespace

Reporter::Reporter(const Trainer& trainer, const Standing& standing)
    : trainer_(trainer),
      peak_flops_(peak_flops(trainer.world().device(), trainer.layout().dtype())),
      latest_(standing.latest),
      best_(standing.best) {
  if (trainer.world().rank() > 0) return;
  const int64_t kept = standing.latest.step - (standing.evaluation_due ? 1 : 0);
  file_.emplace(trainer.config().run.dir / "metrics.jsonl", kept);
  if (trainer.config().logging.tensorboard && (kept < trainer.dataset().steps || standing.evaluation_due))
    events_.emplace(trainer.config().run.dir / "tensorboard", kept + 1);
  progress_.emplace(trainer.dataset().steps);
}

void Reporter::count(const dist::StepReport& report) {
  ++steps_since_;
  if (report.update.skips_in_a_row > 0)
    note(fmt::format("step {}: the gradient is not finite, so all ranks skip this update", report.update.step));
}

StepMetrics Reporter::measure(const dist::StepReport& report, Clock::time_point ended) {
  ended_ = ended;
  const Config& config = trainer_.config();
  const int64_t tokens = config.training.global_batch_size * config.data.seq_len;
  const double seconds = std::chrono::duration<double>(ended - since_).count() / static_cast<double>(steps_since_);
  StepMetrics metrics{.step = report.update.step,
                      .tokens = report.update.step * tokens,
                      .loss = report.loss,
                      .grad_norm = report.update.grad_norm,
                      .lr = report.update.lr,
                      .step_ms = 1e3 * seconds,
                      .tokens_per_sec = static_cast<double>(tokens) / seconds,
                      .peak_gib = static_cast<double>(memory_stats(trainer_.world().device()).peak) / (1 << 30),
                      .max_load = report.max_load};
  if (report.max_load || report.auxiliary_loss != 0) metrics.aux_loss = report.auxiliary_loss;
  if (peak_flops_ && trainer_.decoder() != nullptr) {
    metrics.mfu = metrics.tokens_per_sec * trainer_.decoder()->flops_per_token(config.data.seq_len) /
                  (*peak_flops_ * trainer_.world().size());
  }
  return metrics;
}

void Reporter::log(const StepMetrics& metrics) {
  if (file_) file_->write(metrics);
  if (events_) events_->write(metrics);
  if (progress_) progress_->step(metrics);
  latest_ = metrics;
  if (metrics.val_loss.value_or(NAN) < best_.val_loss.value_or(INFINITY)) best_ = metrics;
  since_ = metrics.val_loss ? Clock::now() : ended_;
  steps_since_ = 0;
}

void Reporter::note(std::string_view line) {
  if (progress_) progress_->note(line);
}

void Reporter::conclude() {
  std::string line = fmt::format("finished {} steps: loss {:.4f}", latest_.step, latest_.loss);
  if (latest_.val_loss && best_.val_loss) {
    line += fmt::format(", validation loss {:.4f} (best {:.4f}, at step {})", *latest_.val_loss, *best_.val_loss,
                        best_.step);
  }
  note(line);
}

}  // namespace quern::trainers
