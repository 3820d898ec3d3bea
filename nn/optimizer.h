#pragma once

#include <string>
#include <vector>

#include <quern/core/schedule.h>
#include <quern/nn/parameter.h>

namespace quern::nn {

/// What an update did. It is read from the device, so asking waits for that update.
struct UpdateReport {
  int64_t step = 0;  ///< from 1, skipped steps included
  double lr = 0;
  double grad_norm = 0;        ///< before clipping
  int64_t skips_in_a_row = 0;  ///< above 0 if this update was skipped, because the gradient was not finite

  static UpdateReport read(const Tensor& state);
};

/// All that an optimizer carries from step to step besides its moments.
struct OptimizerCounters {
  int64_t steps = 0;    ///< skipped ones included
  int64_t updates = 0;  ///< that the moments have seen
  int64_t skips_in_a_row = 0;
  double lr = 0;  ///< that the schedule scales
};

/// Updates each process's shard of the f32 master weights, and their compute copy. Its step count, rate and decision
/// to skip are on the device, so `step` never waits and can be captured. Vectors get no weight decay.
/// All processes make it alike, and call `step`, `zero_grad` and the setters together.
class Optimizer {
 public:
  virtual ~Optimizer() = default;
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;

  /// Clips, updates, and clears the gradients. A parameter that backward did not reach has a gradient of zero.
  /// Where `cancel`, one value on the device, is not 0, the gradients are dropped and the step does not count.
  void step(const Tensor& cancel = {});
  /// The host's part of that, for after a graph has replayed it.
  void mark_stepped() const;
  /// Discards the gradients without an update.
  void zero_grad() const;
  /// Changes the rate that the schedule scales.
  void set_lr(double lr) const;

  UpdateReport report() const { return UpdateReport::read(state_); }
  /// A clone of this can be passed to UpdateReport::read later.
  const Tensor& state() const { return state_; }
  /// Expires with the optimizer.
  std::weak_ptr<const void> lifetime() const { return lifetime_; }
  /// Views of the state, one i32 each: the steps taken so far, and whether the latest changed the weights.
  Tensor steps() const;
  Tensor applied() const;
  const Parameters& parameters() const { return parameters_; }

  /// It waits for the latest update.
  OptimizerCounters counters() const;
  void set_counters(const OptimizerCounters& counters) const;
  /// As PyTorch names them, such as "exp_avg".
  const std::vector<std::string>& moment_names() const { return common_.moments; }
  /// For `parameters()[index]`, a view of each moment that is laid out like its shard's master.
  const Tensors& moments(size_t index) const { return moments_.at(index); }

 protected:
  struct Common {
    double lr;
    double weight_decay;
    double max_grad_norm;
    Schedule schedule;
    std::vector<std::string> moments;
    double beta1 = 0;
    double beta2 = 0;
    double eps = 0;
    double momentum = 0;
    DType moment_dtype = DType::f32;
  };
  /// Shards that follow each other in memory and are treated alike, so that one launch updates them.
  struct Run {
    Shard shard;
    float weight_decay = 0;
    Tensor m;
    Tensor v;
  };

  Optimizer(const Parameters& parameters, const Common& common);
  const Common& common() const { return common_; }

 private:
  virtual void update(const Run& run) const = 0;
  void check() const;
  void make_runs();
  /// See Store::announce.
  void announce(const std::string& call, std::vector<std::string> details = {}) const;
  Tensor sum_of_squares() const;

  Parameters parameters_;
  Common common_;
  int64_t number_ = 0;  ///< among its store's
  std::vector<Run> runs_;
  std::vector<Tensors> moments_;
  Tensor state_;
  std::shared_ptr<const void> lifetime_ = std::make_shared<char>();
};

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0.1;
  double max_grad_norm = 0;  ///< of all gradients together, over all processes; 0 for no clipping
  Schedule schedule;
  /// Keeps both moments in bf16, rounded stochastically: 4 bytes for each weight, and not 8.
  bool compact = false;
};

class AdamW final : public Optimizer {
 public:
  /// Frozen parameters are passed over.
  explicit AdamW(const Parameters& parameters, const AdamWOptions& options = {});

 private:
  void update(const Run& run) const override;
};

struct SgdOptions {
  double lr = 1e-2;
  double momentum = 0;
  double weight_decay = 0;
  double max_grad_norm = 0;
  Schedule schedule;
};

class Sgd final : public Optimizer {
 public:
  explicit Sgd(const Parameters& parameters, const SgdOptions& options = {});

 private:
  void update(const Run& run) const override;
};

}  // namespace quern::nn
