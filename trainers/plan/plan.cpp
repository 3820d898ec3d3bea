#include <algorithm>
#include <set>

#include <quern/core/portable.h>
#include <quern/core/runtime/counting.h>
#include <quern/core/storage.h>
#include <quern/dist/pipeline/simulator.h>
#include <quern/dist/step.h>
#include <quern/trainers/assembly.h>
#include <quern/trainers/plan/plan.h>

namespace quern::trainers {
namespace {

constexpr int64_t max_microbatches = 16384;

dist::Simulation simulate(dist::ScheduleSpec spec, int64_t microbatches,
                          const std::vector<dist::ChunkCost>& costs = {}) {
  spec.microbatches = microbatches;
  std::vector<dist::RankSchedule> schedules;
  schedules.reserve(spec.stages);
  for (int stage = 0; stage < spec.stages; ++stage) schedules.push_back(dist::make_schedule(spec, stage));
  return dist::simulate(spec, schedules, costs);
}

/// A schedule in its steady state repeats after this many microbatches.
int64_t period_of(const dist::ScheduleSpec& spec) { return spec.virtual_stages > 1 ? spec.stages : 1; }

/// For each stage, the fewest microbatches that keep as many in flight as the whole step does.
std::vector<int64_t> microbatches_to_fill(const dist::ScheduleSpec& spec) {
  const std::vector<int64_t> full = simulate(spec, spec.microbatches).peak_in_flight;
  std::vector<int64_t> fewest(spec.stages, spec.microbatches);
  const int64_t period = period_of(spec);
  for (int64_t count = period + spec.microbatches % period; count < std::ranges::max(fewest); count += period) {
    const std::vector<int64_t> in_flight = simulate(spec, count).peak_in_flight;
    for (size_t stage = 0; stage < fewest.size(); ++stage) {
      if (in_flight[stage] == full[stage]) fewest[stage] = std::min(fewest[stage], count);
    }
  }
  return fewest;
}

int64_t gradient_bytes(const nn::Parameters& trained) {
  std::set<int64_t> seen;
  int64_t bytes = 0;
  for (const nn::Parameter& parameter : trained) {
    const Block& block = *parameter.shard().gradient.storage()->block();
    if (seen.insert(block.serial).second) bytes += block.bytes;
  }
  return bytes;
}

/// One stage's first rank, as the trainer would set it up.
class Rehearsal {
 public:
  Rehearsal(const Config& config, int rank, int world_size, int64_t microbatch_size)
      : config_(config), microbatch_size_(microbatch_size), model_(build_model(config)) {
    reset_peak_memory(Device::cuda);
    layout_ = fully_shard(*model_, counting_world(rank, world_size, traffic_), shard_options(config, Device::cuda));
    const int64_t sharded = used();
    optimizer_ = make_optimizer(config, *model_, /*steps=*/1);
    plan_.optimizer = used() - sharded;
    plan_.gradients = gradient_bytes(optimizer_->parameters());
    plan_.weights = sharded - plan_.gradients;
  }

  /// Past `filling` microbatches, each period of the schedule adds the same traffic and no memory.
  StagePlan plan(const dist::ScheduleSpec& spec, int64_t filling) {
    step(1);  // which calibrates FP8, and teaches the layout what to prefetch
    const int64_t period = period_of(spec);
    const int64_t count = std::min(spec.microbatches, filling + period);
    plan_.traffic = step(count);
    if (count < spec.microbatches) {
      const Traffic longer = step(count + period);
      const double periods = static_cast<double>(spec.microbatches - count) / static_cast<double>(period);
      for (const auto kind : {&Traffic::gathers, &Traffic::reductions, &Traffic::all_to_all, &Traffic::pipeline})
        plan_.traffic.*kind += periods * (longer.*kind - plan_.traffic.*kind);
    }
    plan_.peak = memory_stats(Device::cuda).peak - before_;
    return plan_;
  }

  /// Of all stages' chunks, by their multiplications.
  std::vector<dist::ChunkCost> chunk_costs() const {
    const std::vector<int64_t>& bounds = layout_->chunk_bounds();
    std::vector<dist::ChunkCost> costs;
    for (size_t chunk = 0; chunk + 1 < bounds.size(); ++chunk) {
      double forward = 0;
      for (int64_t link = bounds[chunk]; link < bounds[chunk + 1]; ++link) forward += model_->links()[link].cost;
      costs.push_back({forward, forward * (config_.training.recompute == Recompute::full ? 3 : 2)});
    }
    return costs;
  }

 private:
  int64_t used() const { return memory_stats(Device::cuda).used - before_; }

  Traffic step(int64_t microbatches) {
    const auto ids = [&] {
      return Tensor::empty({microbatches * microbatch_size_, config_.data.seq_len}, DType::i32, Device::cuda);
    };
    traffic_ = {};
    dist::Step run(*model_, *optimizer_, {microbatches, config_.parallelism.overlap, dist::GraphMode::none});
    run({ids(), ids(), config_.data.document_mask.value_or(false) ? ids() : Tensor()});
    return traffic_;
  }

  const Config& config_;
  int64_t microbatch_size_;
  int64_t before_ = memory_stats(Device::cuda).used;
  Traffic traffic_;
  StagePlan plan_;
  std::unique_ptr<nn::Chain> model_;
  std::shared_ptr<dist::ShardedModel> layout_;
  std::unique_ptr<nn::Optimizer> optimizer_;
};

}  // namespace

JobPlan plan_job(const Config& config, int world_size) {
  check_combinations(config, {.world_size = world_size});
  const ParallelismConfig& layout = config.parallelism;
  const auto stages = static_cast<int>(layout.pp);
  const int64_t samples = config.training.global_batch_size / (world_size / stages);
  const int64_t microbatches = count_microbatches(config, samples);
  if (microbatches > max_microbatches) {
    reject("{} makes {} microbatches on each rank, and a plan takes at most {}",
           config.cite("training.global_batch_size"), microbatches, max_microbatches);
  }
  const dist::ScheduleSpec spec{.stages = stages,
                                .virtual_stages = stages > 1 ? static_cast<int>(layout.virtual_stages) : 1,
                                .microbatches = microbatches,
                                .paired = layout.overlap && layout.ep > 1};

  runtime::use_counting_gpu();
  set_default_device(Device::cuda);
  settings().deterministic = config.run.deterministic;
  JobPlan plan{.microbatches = microbatches, .microbatch_size = ceil_div(samples, microbatches)};
  const std::vector<int64_t> filling = microbatches_to_fill(spec);
  for (int stage = 0; stage < stages; ++stage) {
    Rehearsal rehearsal(config, stage * (world_size / stages), world_size, plan.microbatch_size);
    plan.stages.push_back(rehearsal.plan(spec, filling[stage]));
    if (stage == 0) plan.bubble = simulate(spec, microbatches, rehearsal.chunk_costs()).bubble;
  }
  return plan;
}

}  // namespace quern::trainers
