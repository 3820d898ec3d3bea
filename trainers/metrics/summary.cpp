#include <quern/trainers/metrics/progress.h>
#include <quern/trainers/metrics/summary.h>

namespace quern::trainers {
namespace {

std::string rounded(int64_t count) {
  const auto value = static_cast<double>(count);
  if (count >= 1'000'000'000) return fmt::format("{:.2f}B", value / 1e9);
  if (count < 1000) return std::to_string(count);
  return count >= 1'000'000 ? fmt::format("{:.1f}M", value / 1e6) : fmt::format("{:.1f}k", value / 1e3);
}

std::string counted(int64_t count, std::string_view noun, std::string_view plural = "s") {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : plural);
}

std::string describe_model(const Trainer& trainer) {
  int64_t all = 0;
  int64_t trained = 0;
  for (const nn::Parameter& parameter : trainer.model().parameters()) {
    all += parameter.shape().numel();
    trained += parameter.trainable() ? parameter.shape().numel() : 0;
  }
  const nn::DecoderConfig& config = trainer.config().model.decoder;
  std::string shape = counted(std::ssize(trainer.model().blocks()), "layer");
  if (trainer.decoder() != nullptr) shape += fmt::format(" of width {}", config.width);
  if (config.experts > 0) shape += fmt::format(", {} experts", config.experts);
  return fmt::format("{} parameters{}, {}, vocabulary {}", rounded(all),
                     rounded(trained) != rounded(all) ? fmt::format(" ({} trained)", rounded(trained)) : "", shape,
                     config.vocab_size);
}

std::string describe_data(const Dataset& dataset) {
  const std::string held_out = dataset.validation ? rounded(dataset.validation->tokens()) : "none";
  std::string text = fmt::format("{} tokens to train on, {} for validation", rounded(dataset.train.tokens()), held_out);
  if (dataset.truncated + dataset.dropped > 0) {
    text += fmt::format("; of the overlong records, {} truncated and {} dropped", dataset.truncated, dataset.dropped);
  }
  return text;
}

std::string describe_batch(const Trainer& trainer) {
  const Config& config = trainer.config();
  return fmt::format("{} of {} x {} tokens; a rank takes {} in {}", counted(trainer.dataset().steps, "step"),
                     config.training.global_batch_size, config.data.seq_len, counted(trainer.samples(), "sample"),
                     counted(trainer.microbatches(), "microbatch", "es"));
}

std::string describe_layout(const Trainer& trainer) {
  if (trainer.world().size() == 1) return "1 rank";
  const ParallelismConfig& given = trainer.config().parallelism;
  const bool overlaps = given.ep > 1 && given.overlap && trainer.microbatches() > 1;
  return fmt::format("{} ranks = {} x {} x {}; ep {}{}", trainer.world().size(), counted(given.pp, "stage"),
                     counted(given.dp_replicate, "replica"),
                     counted(trainer.world().size() / given.pp / given.dp_replicate, "shard"), given.ep,
                     overlaps ? ", overlapped" : "");
}

std::string describe_device(const Trainer& trainer) {
  const Device device = trainer.world().device();
  std::string precision = trainer.layout().dtype() == DType::f32 ? "fp32" : "bf16";
  if (trainer.config().training.precision == DType::e4m3) precision += " with FP8 products";
  return fmt::format("{}, {}, {}", device_name(device), precision, describe(trainer.graph_choice()));
}

}  // namespace

std::string describe(const dist::GraphChoice& choice) {
  std::string graph = choice.mode == dist::GraphMode::step ? "one graph a step" : "graphs cut into layers";
  if (choice.mode == dist::GraphMode::none) graph = "no graphs";
  return choice.reason.empty() ? graph : graph + ", because " + choice.reason;
}

std::string summarize(const Trainer& trainer) {
  const double gib = static_cast<double>(memory_stats(trainer.world().device()).used) / (1 << 30);
  return fmt::format(
      "model   {}\ndata    {}\nbatch   {}\nlayout  {}\ndevice  {}\n"
      "memory  {} on this rank for weights, gradients and optimizer state\noutput  {}\n",
      describe_model(trainer), describe_data(trainer.dataset()), describe_batch(trainer), describe_layout(trainer),
      describe_device(trainer), format_memory(gib), trainer.config().run.dir.string());
}

}  // namespace quern::trainers
