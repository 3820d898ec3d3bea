#include <algorithm>
#include <cmath>
#include <limits>

#include <fmt/format.h>

#include <quern/trainers/data/dataset.h>
#include <quern/trainers/data/files.h>
#include <quern/trainers/data/token_stream.h>

namespace quern::trainers {
namespace {

using Paths = std::vector<std::filesystem::path>;

std::shared_ptr<const TokenStream> open_stream(const Config& config, const std::string& key, const Paths& patterns) {
  try {
    return std::make_shared<TokenStream>(find_files(patterns), config.data, config.model.decoder.vocab_size);
  } catch (const InputError& error) {
    reject("{}: {}", config.cite(key), error.what());
  }
}

/// `key` is the one to blame if the range is too short.
Samples cut(const Config& config, const std::string& key, const Paths& patterns,
            std::shared_ptr<const TokenStream> stream, Samples::Options range) {
  range.seq_len = config.data.seq_len;
  range.seed = config.run.seed;
  if (range.end - range.begin <= range.seq_len) {
    reject("{} gives {} tokens of {} for {}, but one sample with data.seq_len {} needs {}", config.cite(key),
           range.end - range.begin, fmt::join(std::vector<std::string>(patterns.begin(), patterns.end()), ", "),
           range.order == Samples::Order::once ? "validation" : "training", range.seq_len, range.seq_len + 1);
  }
  return {std::move(stream), range};
}

/// Fractions such as 0.1 are inexact, so a product that is meant to be whole must not be rounded up past it.
double ceil_product(double fraction, double count) { return std::ceil(fraction * count * (1 - 1e-15)); }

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
  const DataConfig& data = config.data;
  const auto stream = open_stream(config, "data.train", data.train);
  const int64_t size = stream->size();
  const auto held_out = static_cast<int64_t>(ceil_product(data.validation_fraction, static_cast<double>(size)));
  const auto order = data.shuffle ? Samples::Order::shuffled : Samples::Order::repeated;

  const bool enough = size > data.seq_len;
  Dataset dataset{cut(config, enough ? "data.validation_fraction" : "data.train", data.train, stream,
                      {.end = size - held_out, .order = order})};
  dataset.steps = count_steps(config, dataset.train);

  if (held_out > 0) {
    dataset.validation =
        cut(config, "data.validation_fraction", data.train, stream, {.begin = size - held_out, .end = size});
  } else if (!data.validation.empty()) {
    const auto own = open_stream(config, "data.validation", data.validation);
    dataset.validation = cut(config, "data.validation", data.validation, own, {.end = own->size()});
  }
  if (dataset.validation) {
    const int64_t all = ceil_div(dataset.validation->size(), config.training.global_batch_size);
    dataset.validation_batches = std::min(all, config.eval.batches.value_or(all));
  }
  return dataset;
}

}  // namespace quern::trainers
