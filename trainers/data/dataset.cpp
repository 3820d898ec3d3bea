#include <algorithm>
#include <limits>

#include <quern/core/portable.h>
#include <quern/trainers/data/dataset.h>
#include <quern/trainers/data/sources.h>

namespace quern::trainers {
namespace {

int64_t count_steps(const Config& config, const Samples& train) {
  const TrainingConfig& training = config.training;
  if (training.steps) return *training.steps;
  const auto batch = static_cast<double>(training.global_batch_size);
  const double steps =
      training.tokens
          ? static_cast<double>(ceil_div(*training.tokens, training.global_batch_size * config.data.seq_len))
          : ceil_product(training.epochs.value_or(0), static_cast<double>(train.size()) / batch);
  // The optimizer counts steps in 32 bits.
  if (constexpr int32_t most = std::numeric_limits<int32_t>::max(); steps > most) {
    reject("{} comes to {:.3g} steps, but a run can have at most {}",
           config.cite(training.tokens ? "training.tokens" : "training.epochs"), steps, most);
  }
  return static_cast<int64_t>(steps);
}

}  // namespace

Dataset open_dataset(const Config& config) {
  using enum Samples::Order;
  const DataConfig& data = config.data;
  const Sources sources = open_sources(config);
  Dataset dataset{.train = Samples(sources.train, data.seq_len, data.shuffle ? shuffled : repeated, config.run.seed),
                  .truncated = sources.truncated,
                  .dropped = sources.dropped,
                  .tokenizer = data.tokenizer};
  dataset.steps = count_steps(config, dataset.train);
  if (sources.has_chats) dataset.chat_template = ChatTemplate(data.tokenizer.value(), data.chat_format).source();
  if (!sources.validation.empty()) {
    dataset.validation.emplace(sources.validation, data.seq_len, once, config.run.seed);
    const int64_t all = ceil_div(dataset.validation->size(), config.training.global_batch_size);
    dataset.validation_batches = std::min(all, config.eval.batches.value_or(all));
  }
  return dataset;
}

}  // namespace quern::trainers
