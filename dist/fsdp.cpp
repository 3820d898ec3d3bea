#include <map>

#include <quern/dist/expert_parallel.h>
#include <quern/dist/fsdp.h>
#include <quern/dist/fsdp/plan.h>
#include <quern/dist/fsdp/units.h>

namespace quern::dist {
namespace {

Strategy strategy_for_stage(const Plan& plan, const ShardOptions& options) {
  if (options.pp == 1 || options.strategy != Strategy::optim_grads_params) return options.strategy;
  int64_t bytes = 0;
  for (const ParameterPlan& entry : plan.parameters)
    bytes += entry.here ? entry.parameter.shape().numel() * size_of(options.dtype) : 0;
  return bytes <= options.stage_keep_bytes ? Strategy::optim_grads : options.strategy;
}

/// The ranks that play this rank's part on each of `stages`.
Communicator& across_stages(const Mesh& mesh, const std::set<int>& stages) {
  const std::vector<int> pipeline = mesh.members({Axis::stage});
  std::vector<int> members;
  members.reserve(stages.size());
  for (const int stage : stages) members.push_back(pipeline[stage]);
  return mesh.world().group(members, "reduce");
}

Bucket make_bucket(const std::vector<const ParameterPlan*>& entries, const Mesh& mesh, Strategy strategy,
                   const nn::Placement& placement, const std::shared_ptr<nn::Store>& store) {
  const ParameterPlan& first = *entries.front();
  // A frozen weight has no optimizer state, so sharding it gains something only if it is not kept gathered.
  const bool sharded =
      first.parameter.trainable() ? strategy != Strategy::no_shard : strategy == Strategy::optim_grads_params;
  Axes shards;
  Axes replicas{Axis::replica};
  (sharded ? shards : replicas).push_back(Axis::expert_shard);
  if (!first.spread) (sharded ? shards : replicas).push_back(Axis::expert);

  const BucketGroups groups{mesh.group(shards, "gather"), mesh.group(shards, "reduce"), mesh.group(replicas, "reduce"),
                            across_stages(mesh, first.stages)};
  const int count = groups.gather.size();
  const nn::Split split{.index = groups.gather.rank(),
                        .count = count,
                        .counted = groups.replicas.rank() == 0 && groups.stages.rank() == 0,
                        .keeps_values = count == 1 || strategy != Strategy::optim_grads_params,
                        .keeps_gradients = count == 1 || strategy == Strategy::optim};
  nn::Parameters parameters;
  for (const ParameterPlan* entry : entries) parameters.push_back(entry->parameter);
  return {nn::FlatParameters(parameters, placement, split, store), groups};
}

void place(const Plan& plan, const Mesh& mesh, Strategy strategy, const nn::Placement& placement,
           const std::shared_ptr<nn::Store>& store, Units& units) {
  // One bucket for each kind of parameter in a unit. One that several stages hold has a bucket to itself, and comes
  // first, so that all those stages lay it out alike and reach it in the same order.
  using Kind = std::tuple<bool, std::string, bool, bool>;
  std::vector<std::map<Kind, std::vector<const ParameterPlan*>>> kinds(plan.units.size());
  nn::Parameters states;
  for (const ParameterPlan& entry : plan.parameters) {
    const nn::Parameter& parameter = entry.parameter;
    if (parameter.is_state()) {
      states.push_back(parameter);
    } else if (!entry.here) {
      const nn::FlatParameters elsewhere({parameter}, placement, {.absent = true}, store);
    } else {
      const bool shared = entry.stages.size() > 1;
      if (shared) across_stages(mesh, entry.stages);
      kinds[entry.unit][{!shared, shared ? parameter.name() : "", entry.spread, parameter.trainable()}].push_back(
          &entry);
    }
  }
  nn::place_whole(states, placement, store, /*counted=*/mesh.world().rank() == 0);

  for (size_t unit = 0; unit < plan.units.size(); ++unit) {
    std::vector<Bucket> buckets;
    for (const auto& [kind, entries] : kinds[unit])
      buckets.push_back(make_bucket(entries, mesh, strategy, placement, store));
    if (unit == 0 || !buckets.empty()) units.add(*plan.units[unit], std::move(buckets));
  }
}

/// A Step tells each pass which samples it has. In a hand-written loop, all ranks would draw the same dropout masks.
void vary_draws_by_rank(nn::ModuleBase& model, int data_rank) {
  const auto vary = [data_rank](nn::Call& /*call*/) {
    Pass& pass = current_pass();
    if (!pass.step) pass.frames.back().key = derive_key(pass.frames.back().key, data_rank);
  };
  model.add_hooks({.pre_forward = vary, .capturable = true});
}

}  // namespace

ShardedModel::ShardedModel(const World& world, const ShardOptions& options)
    : mesh_(world, {options.pp, options.dp_replicate, options.ep}),
      everyone_(world.everyone()),
      dtype_(options.dtype),
      units_(std::make_unique<Units>()) {}

ShardedModel::~ShardedModel() = default;

void ShardedModel::finish_gradients() { units_->finish_gradients(); }

int64_t ShardedModel::gathered_units() const { return units_->gathered(); }

int64_t ShardedModel::peak_gathered_units() const { return units_->peak_gathered(); }

std::shared_ptr<ShardedModel> fully_shard(nn::ModuleBase& model, const World& world, const ShardOptions& options) {
  const auto sharded = std::make_shared<ShardedModel>(world, options);
  const Mesh& mesh = sharded->mesh();
  const Plan plan = make_plan(model, mesh, options);
  model.set_store(sharded);
  const nn::Placement placement{world.device(), options.dtype, options.seed};
  if (world.size() == 1) {
    nn::place_whole(model.parameters(), placement, sharded);
    return sharded;
  }
  sharded->chunk_bounds_ = plan.chunk_bounds;
  place(plan, mesh, strategy_for_stage(plan, options), placement, sharded, *sharded->units_);
  vary_draws_by_rank(model, mesh.index(Mesh::data_axes()));
  if (options.ep > 1) sharded->expert_parallel_ = std::make_unique<ExpertParallel>(model, mesh);
  return sharded;
}

}  // namespace quern::dist
