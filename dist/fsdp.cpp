#include <map>
#include <utility>

#include <quern/dist/comm/transport.h>
#include <quern/dist/expert_parallel.h>
#include <quern/dist/fsdp.h>
#include <quern/dist/fsdp/call_order.h>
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
  return mesh.world().transport().group(members, "reduce");
}

Bucket make_bucket(const Plan& plan, const std::vector<const ParameterPlan*>& entries, const Mesh& mesh,
                   Strategy strategy, const nn::Placement& placement, const std::shared_ptr<nn::Store>& store) {
  const ParameterPlan& first = *entries.front();
  // A frozen weight has no optimizer state, so sharding it gains something only if it is not kept gathered.
  const bool sharded =
      first.parameter.trainable() ? strategy != Strategy::no_shard : strategy == Strategy::optim_grads_params;
  Axes shards;
  Axes replicas{Axis::replica};
  (sharded ? shards : replicas).push_back(Axis::expert_shard);
  if (!first.spread) (sharded ? shards : replicas).push_back(Axis::expert);

  const BucketGroups groups{mesh.group(shards, "gather"),   mesh.group(shards, "reduce"),
                            mesh.group(replicas, "reduce"), across_stages(mesh, first.stages),
                            mesh.world().transport(),       first.spread && plan.uneven_experts};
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
  // One bucket for each kind of parameter in a unit. One that several stages hold has a bucket to itself, so that
  // they all lay it out alike.
  using Kind = std::tuple<std::string, bool, bool>;
  std::vector<std::map<Kind, std::vector<const ParameterPlan*>>> kinds(plan.units.size());
  for (const ParameterPlan& entry : plan.parameters) {
    const nn::Parameter& parameter = entry.parameter;
    if (parameter.is_state()) {
      // Its module changes it only on the stages that run it.
      const bool counted = mesh.index({Axis::stage}) == *entry.stages.begin() && mesh.index(Mesh::data_axes()) == 0;
      nn::place_whole({parameter}, placement, store, counted);
    } else if (!entry.here) {
      const nn::FlatParameters elsewhere({parameter}, placement, {.absent = true}, store);
    } else {
      const bool shared = entry.stages.size() > 1;
      if (shared) across_stages(mesh, entry.stages);
      kinds[entry.unit][{shared ? parameter.name() : "", entry.spread, parameter.trainable()}].push_back(&entry);
    }
  }

  for (size_t unit = 0; unit < plan.units.size(); ++unit) {
    std::vector<Bucket> buckets;
    for (const auto& [kind, entries] : kinds[unit])
      buckets.push_back(make_bucket(plan, entries, mesh, strategy, placement, store));
    if (unit == 0 || !buckets.empty()) units.add(*plan.units[unit], std::move(buckets));
  }
}

Statement describe(nn::ModuleBase& model, const ShardOptions& options) {
  const auto& [units, strategy, dp_replicate, pp, virtual_stages, ep, stage_keep_bytes, dtype, seed] = options;
  Statement statement{"shards a model"};
  const auto note = [&](const char* name, const auto& value) {
    statement.details.push_back(fmt::format("has {} {}", name, value));
  };
  note("units", '"' + units + '"');
  note("strategy", std::to_underlying(strategy));
  note("dp_replicate", dp_replicate);
  note("pp", pp);
  note("virtual_stages", virtual_stages);
  note("ep", ep);
  note("stage_keep_bytes", stage_keep_bytes);
  note("dtype", dtype);
  note("seed", seed);
  for (const nn::Parameter& parameter : model.parameters())
    note(parameter.trainable() ? "parameter" : "frozen parameter", parameter.name() + to_string(parameter.shape()));
  return statement;
}

/// A Step tells each pass which of all ranks' samples it has. In a hand-written loop, every rank would draw the same
/// dropout masks, and weigh its auxiliary losses as if it were alone.
void place_passes_among_ranks(nn::ModuleBase& unit, const Mesh& mesh) {
  const auto enter = [rank = mesh.index(Mesh::data_axes()), ranks = mesh.size(Mesh::data_axes())](nn::Call& /*call*/) {
    Pass& pass = current_pass();
    if (std::exchange(pass.microbatch.among_ranks, true)) return;
    pass.frames.back().key = derive_key(pass.frames.back().key, rank);
    pass.microbatch.share /= ranks;
  };
  const auto leave = [](nn::Call& call) { current_pass().microbatch = call.microbatch; };
  unit.add_hooks({.pre_forward = enter, .post_forward = leave, .capturable = true, .outermost = true});
}

}  // namespace

ShardedModel::ShardedModel(const World& world, const ShardOptions& options)
    : mesh_(world, {options.pp, options.dp_replicate, options.ep}),
      everyone_(world.transport().everyone()),
      dtype_(options.dtype),
      units_(std::make_unique<Units>()),
      call_order_(std::make_unique<CallOrder>(mesh_)) {}

ShardedModel::~ShardedModel() = default;

void ShardedModel::announce(const std::string& call, const std::vector<std::string>& details) {
  call_order_->agree({call, details});
}

void ShardedModel::finish_gradients() {
  call_order_->agree({"finishes its gradients"});
  call_order_->run([&] { units_->finish_gradients(); });
}

void ShardedModel::sum_across_stages() {
  call_order_->run([&] { units_->sum_across_stages(); });
}

void ShardedModel::mark_gradients_finished() { units_->mark_gradients_finished(); }

void ShardedModel::sum_over_processes(const Tensor& x) { everyone_.all_reduce(x); }

void ShardedModel::max_over_processes(const Tensor& x) { everyone_.all_reduce(x, Reduction::max); }

int64_t ShardedModel::gathered_units() const { return units_->gathered(); }

int64_t ShardedModel::peak_gathered_units() const { return units_->peak_gathered(); }

std::shared_ptr<ShardedModel> fully_shard(nn::ModuleBase& model, const World& world, const ShardOptions& options) {
  world.agree(describe(model, options));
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
  for (nn::ModuleBase* unit : plan.units) {
    place_passes_among_ranks(*unit, mesh);
    sharded->call_order_->watch(*unit);
  }
  // So that the count also moves on a rank whose own parameters are all frozen.
  model.add_hooks({.pre_backward = [tally = sharded->contributions](nn::Call& /*call*/) { ++*tally; },
                   .capturable = true,
                   .sees_gradients = false});
  if (options.ep > 1) sharded->expert_parallel_ = std::make_unique<ExpertParallel>(model, mesh);
  return sharded;
}

}  // namespace quern::dist
