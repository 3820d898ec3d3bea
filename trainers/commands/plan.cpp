#include <algorithm>
#include <cmath>
#include <ranges>

#include <quern/trainers/blaming.h>
#include <quern/trainers/commands/commands.h>
#include <quern/trainers/data/files.h>
#include <quern/trainers/plan/plan.h>

namespace quern::trainers {
namespace {

constexpr int max_world_size = 1 << 17;
/// Allowances for what the count does not see.
constexpr double fragmentation = 0.1;
constexpr double context_gib = 3;

double gib(auto bytes) { return static_cast<double>(bytes) / (1 << 30); }

/// A new model on text gets the vocabulary of bytes, and but for a .txt only the file shows that it is text.
void refuse_guessed_vocabulary(const Config& config) {
  const DataConfig& data = config.data;
  const bool is_given = config.origins.contains("data.tokenizer") || config.origins.contains("model.vocab_size");
  const bool reads_bytes = data.tokenizer && data.tokenizer->is_bytes();
  if (is_given || !reads_bytes || data.tokenizer->vocab_size() != config.model.decoder.vocab_size) return;
  for (const DataEntry& entry : data.train) {
    if (entry.path.extension() != ".txt" && data.format != DataFormat::text)
      blaming("without model.vocab_size or data.tokenizer, a plan needs the data",
              [&] { find_files(entry.path, data); });
  }
}

void print_stages(const std::vector<StagePlan>& stages) {
  fmt::print("\n{:7}{:<55}{}\n", "", "memory of a rank, GiB", "its traffic in a step, GiB");
  fmt::print(
      "stage  weights  gradients  optimizer  activations     peak    gathers  reductions  all-to-all  pipeline\n");
  for (const auto& [index, stage] : std::views::enumerate(stages)) {
    const Traffic& traffic = stage.traffic;
    fmt::print("{:5} {:8.2f} {:10.2f} {:10.2f} {:12.2f} {:8.2f} {:10.2f} {:11.2f} {:11.2f} {:9.2f}\n", index,
               gib(stage.weights), gib(stage.gradients), gib(stage.optimizer), gib(stage.activations()),
               gib(stage.peak), gib(traffic.gathers), gib(traffic.reductions), gib(traffic.all_to_all),
               gib(traffic.pipeline));
  }
}

void print_verdict(const std::vector<StagePlan>& stages, double memory_gib) {
  const auto fullest = std::ranges::max_element(stages, {}, &StagePlan::peak);
  const double needed = gib(fullest->peak) * (1 + fragmentation) + context_gib;
  fmt::print("{}: stage {} needs {:.1f} of {:.1f} GiB, with {:.0f}% for fragmentation and {} GiB for CUDA and NCCL\n",
             needed <= memory_gib ? "fits" : "does not fit", fullest - stages.begin(), needed, memory_gib,
             100 * fragmentation, context_gib);
}

}  // namespace

void plan(const std::vector<std::string>& words, const PlanRequest& request) {
  if (request.world_size < 1 || request.world_size > max_world_size)
    reject("--world-size is {}, but must be from 1 to {}", request.world_size, max_world_size);
  if (!std::isfinite(request.memory_gib) || request.memory_gib <= 0)
    reject("--memory-gib is {}, but must be a number above 0", request.memory_gib);
  const Config config = load_words(words);
  refuse_guessed_vocabulary(config);
  const JobPlan job = plan_job(config, request.world_size);
  fmt::print("modelled for a world of {}; microbatches: {} of {} x {} tokens\n", request.world_size, job.microbatches,
             job.microbatch_size, config.data.seq_len);
  print_stages(job.stages);
  fmt::print("\npipeline bubble: {:.1f}%\n", 100 * job.bubble);
  print_verdict(job.stages, request.memory_gib);
}

}  // namespace quern::trainers
