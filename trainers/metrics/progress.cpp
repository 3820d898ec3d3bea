#include <algorithm>
#include <cmath>
#include <vector>

#include <fmt/color.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <quern/core/process.h>
#include <quern/dist/launcher.h>
#include <quern/trainers/metrics/progress.h>

namespace quern::trainers {
namespace {

constexpr std::string_view erase_line = "\r\x1b[K";

/// A launcher gives its ranks a pseudo-terminal even where its own output goes to a file.
bool is_terminal(std::FILE* out) {
  return isatty(fileno(out)) != 0 && environment_variable("TERM") != "dumb" && !dist::has_launcher();
}

/// With `decimals`, or more where a small value would show fewer than two digits.
std::string fixed(double value, int decimals) {
  const bool small = value > 0 && value < std::pow(10.0, 1 - decimals);
  return small ? fmt::format("{:.2g}", value) : fmt::format("{:.{}f}", value, decimals);
}

std::string abbreviate(double count) {
  if (count >= 999'500) return fmt::format("{:.2f}M", count / 1e6);
  return count >= 1000 ? fixed(count / 1e3, 0) + "k" : fixed(count, 0);
}

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  const int64_t minutes = whole / 60;
  const int64_t hours = minutes / 60;
  if (hours >= 24) return fmt::format("{}d{:02}h", hours / 24, hours % 24);
  if (hours > 0) return fmt::format("{}h{:02}m", hours, minutes % 60);
  return minutes > 0 ? fmt::format("{}m{:02}s", minutes, whole % 60) : fmt::format("{}s", whole);
}

std::string format_bar(int64_t step, int64_t total_steps) {
  constexpr int64_t width = 40;
  const int64_t percent = std::clamp<int64_t>(100 * step / std::max<int64_t>(total_steps, 1), 0, 100);
  return fmt::format("[{:<{}}] {}%", std::string(percent * width / 100, '='), width, percent);
}

}  // namespace

std::string format_memory(double gib) { return gib >= 1 ? fixed(gib, 1) + " GiB" : fixed(1024 * gib, 0) + " MiB"; }

std::string format_step(const StepMetrics& metrics, int64_t total_steps, bool colour) {
  using enum fmt::terminal_color;
  const auto paint = [&](const std::string& text, double value, fmt::terminal_color shade) {
    return colour ? fmt::format(fmt::fg(std::isfinite(value) ? shade : red), "{}", text) : text;
  };
  std::vector<std::string> parts{fmt::format("step {}/{}", metrics.step, total_steps),
                                 "loss " + paint(fmt::format("{:.4f}", metrics.loss), metrics.loss, cyan)};
  if (const auto loss = metrics.val_loss)
    parts.push_back("val_loss " + paint(fmt::format("{:.4f}", *loss), *loss, green));
  parts.push_back("grad_norm " + paint(fixed(metrics.grad_norm, 2), metrics.grad_norm, cyan));
  parts.push_back(fmt::format("lr {:.2e}", metrics.lr));
  parts.push_back(fixed(metrics.step_ms, 0) + " ms");
  parts.push_back(abbreviate(metrics.tokens_per_sec) + " tok/s");
  if (metrics.mfu) parts.push_back("mfu " + fixed(100 * *metrics.mfu, 0) + "%");
  parts.push_back("mem " + format_memory(metrics.peak_gib));
  parts.push_back("eta " + format_duration(static_cast<double>(total_steps - metrics.step) * metrics.step_ms / 1000));
  return fmt::to_string(fmt::join(parts, " | "));
}

Progress::Progress(int64_t total_steps, std::FILE* out)
    : total_steps_(total_steps), out_(out), terminal_(is_terminal(out)) {}

Progress::~Progress() {
  if (bar_.empty()) return;
  std::fwrite(erase_line.data(), 1, erase_line.size(), out_);
  std::fflush(out_);
}

void Progress::step(const StepMetrics& metrics) {
  if (terminal_) bar_ = metrics.step < total_steps_ ? format_bar(metrics.step, total_steps_) : "";
  note(format_step(metrics, total_steps_, terminal_ && environment_variable("NO_COLOR").empty()));
}

void Progress::advance(int64_t step) {
  if (!terminal_ || bar_ == format_bar(step, total_steps_)) return;
  bar_ = format_bar(step, total_steps_);
  fmt::print(out_, "{}{}", erase_line, bar_);
  std::fflush(out_);
}

void Progress::note(std::string_view line) {
  fmt::print(out_, "{}{}\n{}", terminal_ ? erase_line : "", line, bar_);
  std::fflush(out_);
}

}  // namespace quern::trainers
