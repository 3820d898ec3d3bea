#pragma once

#include <functional>
#include <memory>
#include <optional>

#include <quern/core/graph.h>
#include <quern/dist/fsdp.h>
#include <quern/dist/graph_policy.h>
#include <quern/nn/borrowed.h>
#include <quern/nn/fp8.h>
#include <quern/nn/model.h>
#include <quern/nn/moe/balancer.h>
#include <quern/nn/optimizer.h>
#include <quern/nn/outsiders.h>

namespace quern::dist {

struct StepOptions {
  int64_t microbatches = 1;  ///< near-equal parts of this rank's samples
  bool overlap = true;       ///< where experts are spread, hide their all-to-all under another microbatch
  GraphMode graph = GraphMode::automatic;
  uint64_t seed = 0;  ///< of dropout and other draws
};

/// The same on every rank.
struct StepReport {
  double loss = 0;  ///< the mean over all ranks' scored targets, before the update
  double auxiliary_loss = 0;
  std::optional<double> max_load;  ///< of any expert, relative to even routing
  nn::UpdateReport update;
};

/// A step that may still be running. Reading it waits for that step, and for no later one.
class StepResult {
 public:
  StepResult(Tensor sums, Tensor max_load, Tensor update)
      : sums_(std::move(sums)), max_load_(std::move(max_load)), update_(std::move(update)) {}

  StepReport read() const;
  double loss() const { return read().loss; }
  /// Does not wait. The callback runs on another thread, and must not use tensors.
  void when_done(std::function<void()> callback) const;

 private:
  Tensor sums_;
  Tensor max_load_;
  Tensor update_;
};

struct Score {
  double loss = 0;  ///< summed
  double targets = 0;
};

/// One optimizer step under any layout: the schedule, one scale factor for all microbatches and ranks, the update,
/// and its capture as a graph. The first step runs eagerly and the second is captured; so again after any change
/// of the batch's shape or of the model's hooks, and after a tensor that the graph uses has been dropped.
class Step {
 public:
  /// The model has its memory from `fully_shard`, or in a job of one rank from `nn::initialize`. It and the optimizer
  /// must outlive this.
  Step(nn::Model& model, nn::Optimizer& optimizer, const StepOptions& options = {});

  /// `batch` is this rank's share of the samples: the same number on all ranks, and the same samples on all stages.
  /// Stages compare theirs, which waits for the tensors to exist.
  /// All gradients start from zero, and those that the optimizer does not take are left for another.
  /// Ten skipped updates in a row are an error.
  StepResult operator()(const nn::Batch& batch);
  /// Over all ranks, without dropout or gradients. It waits for the device.
  Score evaluate(const nn::Batch& batch);

  const GraphChoice& graph_choice() const { return choice_; }

 private:
  using Modules = std::vector<nn::ModuleBase*>;
  /// All that a capture depends on besides tensors' contents.
  struct Signature {
    std::vector<std::pair<Shape, DType>> tensors;
    nn::HookList hooks;
    std::vector<bool> recomputed;
    int64_t buffer_sizes = 0;
    GraphMode mode = GraphMode::none;
    bool calibrating = false;

    bool operator==(const Signature&) const = default;
  };
  struct Outputs {
    Tensor sums;
    Tensor max_load;
    Tensor excess;
  };

  nn::Batch checked(const char* action, const nn::Batch& batch) const;
  void require_same_samples(const nn::Batch& batch) const;
  Modules modules() const;
  GraphChoice choose_graph(const Modules& called) const;
  Signature signature_of(const nn::Batch& batch, const Modules& called) const;
  Outputs attempt(const nn::Batch& batch);
  void capture(const nn::Batch& batch);
  void drop_graph();
  void see_gradient(const GradientSlot& leaf);
  Outputs launch(const nn::Batch& batch);
  Tensor count_targets(const nn::Batch& batch) const;

  nn::Borrowed<nn::Model> model_;
  nn::Borrowed<nn::Optimizer> optimizer_;
  StepOptions options_;
  std::shared_ptr<ShardedModel> layout_;
  nn::Parameters others_;  ///< trainable, but not by this optimizer
  nn::Outsiders outsiders_;
  std::string obstacle_;  ///< to graphs, that a step has shown
  nn::Balancer balancer_;
  nn::Fp8* fp8_;
  GraphChoice choice_;
  std::optional<StepResult> previous_;

  Signature signature_;
  nn::Batch graph_inputs_;
  Outputs graph_outputs_;
  std::optional<Graph> graph_;
};

}  // namespace quern::dist
