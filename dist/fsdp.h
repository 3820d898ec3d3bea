#pragma once

#include <memory>
#include <string>

#include <quern/dist/mesh.h>
#include <quern/dist/modes.h>
#include <quern/nn/module.h>

namespace quern::dist {

struct ShardOptions {
  /// A glob for the modules that are gathered as one (see ModuleBase::find); by default the model's blocks.
  /// The root is always a unit. All ranks of a stage must call the same units in the same order.
  std::string units;
  Strategy strategy = Strategy::optim_grads_params;
  int dp_replicate = 1;
  int pp = 1;  ///< above 1, the model must be an nn::Chain, and be run by a Step
  int virtual_stages = 1;
  int ep = 1;  ///< spreads every nn::Experts over this many ranks
  /// A pipeline stage whose weights take no more than this keeps them gathered, instead of for one microbatch.
  int64_t stage_keep_bytes = int64_t{16} << 30;
  DType dtype = DType::f32;  ///< of the maths
  uint64_t seed = 0;         ///< of the first values, which do not depend on the layout
};

class CallOrder;
class Units;
class ExpertParallel;

/// A model's layout over the ranks. The model owns it, and it works through the model's public hooks alone.
class ShardedModel final : public nn::Store {
 public:
  ShardedModel(const World& world, const ShardOptions& options);
  ~ShardedModel() override;

  bool is_whole() const override { return mesh_.world().size() == 1; }
  void announce(const std::string& call, const std::vector<std::string>& details) override;
  void finish_gradients() override;
  void sum_over_processes(const Tensor& x) override;
  void max_over_processes(const Tensor& x) override;

  const Mesh& mesh() const { return mesh_; }
  DType dtype() const { return dtype_; }
  /// Chunk c of a pipeline holds the links from `bounds[c]` up to `bounds[c + 1]`. Empty without a pipeline.
  const std::vector<int64_t>& chunk_bounds() const { return chunk_bounds_; }
  CallOrder& call_order() const { return *call_order_; }
  /// Null unless experts are spread over ranks.
  ExpertParallel* expert_parallel() const { return expert_parallel_.get(); }

  /// How many units' weights can be read now, and the most that ever could at once.
  int64_t gathered_units() const;
  int64_t peak_gathered_units() const;

 private:
  friend std::shared_ptr<ShardedModel> fully_shard(nn::ModuleBase& model, const World& world,
                                                   const ShardOptions& options);
  friend class Step;

  /// Completes the gradients of weights that several stages hold. Once a step, before `finish_gradients`.
  void sum_across_stages();
  /// After a graph has replayed a whole step.
  void mark_gradients_finished();

  Mesh mesh_;
  Communicator& everyone_;
  DType dtype_;
  std::vector<int64_t> chunk_bounds_;
  std::unique_ptr<Units> units_;
  std::unique_ptr<CallOrder> call_order_;
  std::unique_ptr<ExpertParallel> expert_parallel_;
};

/// Gives a model its memory and first values, spread over the world. Each unit owns the parameters that no inner
/// unit owns, and a weight that several use belongs to the innermost one around them all. All ranks call it,
/// with the same model and options.
std::shared_ptr<ShardedModel> fully_shard(nn::ModuleBase& model, const World& world, const ShardOptions& options = {});

}  // namespace quern::dist
