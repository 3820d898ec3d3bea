#pragma once

#include <map>

#include <quern/core/stream.h>
#include <quern/dist/fsdp.h>
#include <quern/dist/pipeline/schedule.h>
#include <quern/nn/model.h>

namespace quern::dist {

/// Runs this rank's schedule over one batch. Plain gradient accumulation is the case of one stage.
class Executor {
 public:
  struct Job {
    nn::Batch batch;  ///< this rank's share of the samples
    int64_t microbatches = 1;
    bool paired = false;
    Pass pass;     ///< each forward starts from a copy of this
    Tensor scale;  ///< the gradient of each microbatch's loss; absent to evaluate
  };
  struct Result {
    /// Scalars in f32: this rank's part of the summed loss, and of the auxiliary loss.
    Tensor loss;
    Tensor auxiliary;
  };

  static Result run(nn::Model& model, const ShardedModel& layout, const Job& job);

 private:
  /// A microbatch between its forward and its backward in one chunk.
  struct Flight {
    Tensor output;
    std::shared_ptr<GradientSlot> input_gradient;
  };
  using Mail = std::map<std::pair<bool, Task>, Tensor>;  ///< by whether it is a gradient, and by its consumer

  Executor(nn::Model& model, const ShardedModel& layout, const Job& job);

  void run_schedule();
  void communicate(const Action& action);
  void forward(const Task& task);
  void backward(const Task& task);
  std::pair<int64_t, int64_t> rows_of(int64_t microbatch) const;
  nn::Batch part_of(int64_t microbatch) const;
  Shape link_shape(int64_t microbatch) const;
  Tensor total(const std::map<Task, Tensor>& values) const;

  nn::Model& model_;
  const ShardedModel& layout_;
  const Job& job_;
  Communicator& pipeline_;
  Stream stream_;
  int64_t chunks_;

  Mail inbox_;
  Mail outbox_;
  Tensors being_sent_;
  std::map<Task, Flight> flights_;
  std::map<Task, Tensor> losses_;
  std::map<Task, Tensor> auxiliary_losses_;
};

}  // namespace quern::dist
