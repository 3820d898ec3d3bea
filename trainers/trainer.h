#pragma once

#include <memory>
#include <optional>

#include <quern/dist/step.h>
#include <quern/nn/models/decoder.h>
#include <quern/trainers/config/config.h>
#include <quern/trainers/data/dataset.h>
#include <quern/trainers/data/prefetcher.h>

namespace quern::trainers {

/// A run whose config, data and weight files have been checked, and which has taken no memory yet.
struct Setup {
  Config config;
  Dataset dataset;
  std::unique_ptr<nn::Chain> model;
  bool has_checkpoint = false;  ///< that will be loaded, so the pretrained weights need not be

  /// Null for a registered model.
  nn::Decoder* decoder() const { return dynamic_cast<nn::Decoder*>(model.get()); }
};

/// `words` are config files and overrides. All ranks call it, and if one finds a fault they all throw.
Setup check_setup(const std::vector<std::string>& words, const dist::World& world);

/// A set-up put on its device: the sharded model, its optimizer and its step.
class Trainer {
 public:
  /// All ranks call it. `world` is on the device that the config asks for; see `join`.
  Trainer(Setup setup, const dist::World& world);

  /// The job on the device that the config asks for.
  static dist::World join(const Config& config);

  /// Queues step `number`, which counts from 1.
  dist::StepResult step(int64_t number);
  /// The mean over the validation data's scored tokens, if there are any. `gives_up` is asked before each batch.
  std::optional<double> validation_loss(const std::function<bool()>& gives_up = nullptr);

  const Config& config() const { return setup_.config; }
  const Dataset& dataset() const { return setup_.dataset; }
  const dist::World& world() const { return layout_->mesh().world(); }
  nn::Chain& model() const { return *setup_.model; }
  nn::Decoder* decoder() const { return setup_.decoder(); }
  const dist::ShardedModel& layout() const { return *layout_; }
  nn::Optimizer& optimizer() const { return *optimizer_; }
  const dist::GraphChoice& graph_choice() const { return step_.graph_choice(); }
  /// This rank's share of a step, and the number of microbatches that it is cut into.
  int64_t samples() const;
  int64_t microbatches() const;

 private:
  nn::Batch batch_of(std::optional<Prefetcher>& prefetcher, const Samples& source, int64_t index);

  Setup setup_;
  std::shared_ptr<dist::ShardedModel> layout_;
  std::unique_ptr<nn::Optimizer> optimizer_;
  dist::Step step_;
  std::optional<Prefetcher> train_batches_;
  std::optional<Prefetcher> validation_batches_;
};

}  // namespace quern::trainers
