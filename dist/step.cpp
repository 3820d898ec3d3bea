#include <algorithm>
#include <limits>
#include <ranges>
#include <set>

#include <quern/core/raw.h>
#include <quern/dist/comm/channel.h>
#include <quern/dist/expert_parallel.h>
#include <quern/dist/fsdp/call_order.h>
#include <quern/dist/pipeline/executor.h>
#include <quern/dist/step.h>

namespace quern::dist {
namespace {

constexpr int64_t max_skips = 10;

std::shared_ptr<ShardedModel> layout_of(nn::Model& model, const nn::Optimizer& optimizer) {
  require(model.store() != nullptr,
          "Step: the model has no memory yet; pass it to dist::fully_shard or nn::initialize first");
  for (const nn::Parameter& parameter : optimizer.parameters()) {
    require(&parameter.store() == model.store().get(), "Step: the optimizer has {} of another model", parameter.name());
  }
  if (auto sharded = std::dynamic_pointer_cast<ShardedModel>(model.store())) return sharded;
  require(
      job_size() == 1,
      "Step: each of {} ranks would train a model of its own; pass it to dist::fully_shard with the job's world, or "
      "with dist::alone() if that is meant",
      job_size());
  return std::make_shared<ShardedModel>(alone(optimizer.state().device()), ShardOptions());
}

bool has_spread_experts(const nn::ModuleBase& root) {
  const auto sharded = std::dynamic_pointer_cast<ShardedModel>(root.store());
  return sharded && sharded->expert_parallel() != nullptr;
}

nn::Parameters trained_by_others(nn::Model& model, const nn::Optimizer& optimizer) {
  const auto own = optimizer.parameters() | std::views::transform(&nn::Parameter::name) | std::ranges::to<std::set>();
  nn::Parameters others = model.parameters();
  std::erase_if(others, [&](const nn::Parameter& each) { return !each.trainable() || own.contains(each.name()); });
  return others;
}

}  // namespace

StepReport StepResult::read() const {
  const std::vector<float> sums = sums_.values();
  return {sums[0], sums[1], max_load_ ? std::optional<double>(max_load_.item()) : std::nullopt,
          nn::UpdateReport::read(update_)};
}

void StepResult::when_done(std::function<void()> callback) const {
  const StreamScope scope(Stream::named("report", sums_.device()));  // so that the next step does not wait
  sums_.when_ready([callback = std::move(callback)](std::span<const float> /*sums*/) { callback(); });
}

Step::Step(nn::Model& model, nn::Optimizer& optimizer, const StepOptions& options)
    : model_(model, "the model of a Step"),
      optimizer_(optimizer, "the optimizer of a Step"),
      options_(options),
      layout_(layout_of(model, optimizer)),
      others_(trained_by_others(model, optimizer)),
      outsiders_(model),
      balancer_(model),
      fp8_(nn::Fp8::of(model)),
      choice_(choose_graph(modules())) {
  require(options.microbatches > 0, "Step: there cannot be {} microbatches", options.microbatches);
}

StepResult Step::operator()(const nn::Batch& batch) {
  const nn::Batch local = checked("trains", batch);
  for (const Tensor& x : batch.samples()) {
    require(!wants_gradient(x),
            "Step: the batch's {} wants a gradient, which it would not get; compute it inside the model, or detach it",
            x);
  }
  if (fp8_ != nullptr) fp8_->refresh();
  Outputs outputs = attempt(local);
  // Only with spread experts must the host see a step end before it queues the next.
  while (outputs.excess && layout_->expert_parallel()->adapt(outputs.excess.values())) outputs = attempt(local);

  const StepResult result(raw::clone(outputs.sums), outputs.max_load ? raw::clone(outputs.max_load) : Tensor(),
                          raw::clone(optimizer_->state()));
  // Reading the step before keeps the host at most one step ahead, and the device busy meanwhile.
  if (const auto before = std::exchange(previous_, result)) {
    const nn::UpdateReport update = before->read().update;
    if (update.skips_in_a_row >= max_skips) {
      throw AgreedError<Error>(fmt::format("the gradient was not finite in {} steps in a row, up to step {}",
                                           update.skips_in_a_row, update.step));
    }
  }
  return result;
}

Score Step::evaluate(const nn::Batch& batch) {
  const nn::Batch local = checked("evaluates", batch);
  const Executor::Job job{.batch = local,
                          .microbatches = std::min(options_.microbatches, local.inputs.size(0)),
                          .pass = {.training = false, .records = false, .frames = {{.key = options_.seed}}}};
  const Tensor targets = count_targets(local);
  const Tensor loss = raw::clone(Executor::run(*model_, *layout_, job).loss);
  layout_->sum_over_processes(loss);
  return {loss.item(), targets.item()};
}

nn::Batch Step::checked(const char* action, const nn::Batch& batch) const {
  const auto [inputs, targets, positions] = batch.samples();
  require(inputs.rank() > 0 && targets.rank() > 0 && inputs.size(0) == targets.size(0) && inputs.size(0) > 0,
          "Step: the inputs, {}, and the targets, {}, must hold the same samples", inputs, targets);
  require(!positions || (positions.rank() == 2 && positions.size(0) == inputs.size(0)),
          "Step: the positions, {}, must be [samples, seq] for the inputs, {}", positions, inputs);
  layout_->call_order().announce(fmt::format("{} on {} samples with microbatches = {}{}", action, inputs.size(0),
                                             options_.microbatches, options_.overlap ? "" : " and no overlap"),
                                 {inputs, targets, positions});
  if (!layout_->chunk_bounds().empty()) require_same_samples(batch);
  return batch.map([&](const Tensor& x) { return raw::move_to(x, layout_->mesh().world().device()); });
}

/// The last stage would score the first one's inputs against other targets.
void Step::require_same_samples(const nn::Batch& batch) const {
  const Mesh& mesh = layout_->mesh();
  Statement statement{.call = "compares samples", .group = mesh.index(Mesh::data_axes())};
  for (const auto& [name, x] :
       {std::pair("targets", batch.targets), {"inputs", batch.inputs}, {"positions", batch.positions}}) {
    if (x)
      statement.details.push_back(
          fmt::format("gives its stage of the pipeline the {} with hash {:x}", name, raw::hash(x)));
  }
  mesh.world().agree(statement);
}

// Eager, or by graph

Step::Modules Step::modules() const {
  Modules all = model_->modules();
  all.append_range(outsiders_.modules());
  return all;
}

GraphChoice Step::choose_graph(const Modules& called) const {
  const bool waits = std::ranges::any_of(
      called, [&](const nn::ModuleBase* module) { return module != &*model_ && has_spread_experts(*module); });
  return choose_graph_mode(called, waits ? "the model calls another, which has spread experts" : obstacle_,
                           options_.graph);
}

Step::Signature Step::signature_of(const nn::Batch& batch, const Modules& called) const {
  const ExpertParallel* experts = layout_->expert_parallel();
  Signature signature{.buffer_sizes = experts != nullptr ? experts->generation() : 0,
                      .mode = choice_.mode,
                      .calibrating = fp8_ != nullptr && fp8_->is_calibrating()};
  for (const Tensor& x : batch.samples()) {
    if (x) signature.tensors.emplace_back(x.shape(), x.dtype());
  }
  for (const nn::ModuleBase* module : called) {
    signature.hooks.append_range(module->hooks());
    signature.recomputed.push_back(module->recomputes());
  }
  return signature;
}

Step::Outputs Step::attempt(const nn::Batch& batch) {
  const Modules called = modules();
  choice_ = choose_graph(called);
  std::ranges::for_each(optimizer_->parameters(), &nn::Parameter::clear_gradient);
  std::ranges::for_each(others_, &nn::Parameter::clear_gradient);
  Signature signature = signature_of(batch, called);
  const bool is_eager = signature != signature_ || signature.calibrating || choice_.mode == GraphMode::none ||
                        (graph_ && graph_->has_lost_tensor());
  // If one rank is, all are: a replay runs no host code, and so has no calls to compare.
  if (layout_->mesh().world().agree({.call = "queues a step", .flag = is_eager})) {
    drop_graph();
    Outputs outputs = launch(batch);
    signature_ = std::move(signature);
    return outputs;
  }
  if (!graph_) capture(batch);
  for (const auto& [from, to] : std::views::zip(batch.samples(), graph_inputs_.samples())) {
    if (from) raw::copy(from, to);
  }
  layout_->call_order().run([&] { graph_.value().replay(); });
  layout_->mark_gradients_finished();
  optimizer_->mark_stepped();
  std::ranges::for_each(others_, &nn::Parameter::mark_gradient_present);
  return graph_outputs_;
}

void Step::capture(const nn::Batch& batch) {
  // A capture is cut wherever a hook that is not capturable fires, even one that does nothing.
  std::vector<nn::HookHandle> cuts;
  const ScopeExit remove_cuts([&] { std::ranges::for_each(cuts, &nn::HookHandle::remove); });
  if (options_.graph == GraphMode::layer) {
    const auto nothing = [](nn::Call& /*call*/) {};
    for (nn::ModuleBase* block : model_->blocks()) {
      cuts.push_back(block->add_hooks(
          {.pre_forward = nothing, .pre_backward = nothing, .sees_gradients = false, .outermost = true}));
    }
  }
  graph_inputs_ = batch.map(raw::empty_like);
  try {
    graph_.emplace(batch.inputs.device(), [&] { graph_outputs_ = launch(graph_inputs_); });
  } catch (const Error& error) {
    if (typeid(error) != typeid(Error)) throw;
    fail(
        "{}. The step ran eagerly, so a module or hook may be wrongly declared capturable, or the model may use what a "
        "hook that is not capturable gives it",
        error.what());
  }
  // The first replay is still right.
  if (graph_->has_lost_tensor()) obstacle_ = "the model replaces a tensor that it keeps from one step to the next";
}

void Step::drop_graph() {
  graph_.reset();
  graph_inputs_ = {};
  graph_outputs_ = {};
  signature_ = {};
}

// The step itself

Tensor Step::count_targets(const nn::Batch& batch) const {
  const Tensor& targets = batch.targets;
  const Mesh& mesh = layout_->mesh();
  if (is_floating(targets.dtype())) {
    return Tensor::full({}, static_cast<double>(targets.size(0) * mesh.size(Mesh::data_axes())), DType::f32,
                        targets.device());
  }
  const Tensor scored = sum(less(Tensor::full({}, -0.5, DType::f32, targets.device()), cast(targets, DType::f32)));
  // Every stage counts the same samples, so only the first speaks.
  if (mesh.index({Axis::stage}) > 0) raw::fill(scored, 0);
  layout_->sum_over_processes(scored);
  return scored;
}

void Step::see_gradient(const GradientSlot& leaf) {
  if (leaf.tally() == model_->store()->contributions) return;
  require(layout_->expert_parallel() == nullptr,
          "{} would get its gradient again if this step were repeated, as one with spread experts may be; make it a "
          "parameter of the model, or detach it",
          leaf.name());
  // A replay could not tell another model that it has a gradient. A variable always counts as having one.
  if (leaf.tally()) obstacle_ = fmt::format("the model trains {}, which is not its own", leaf.name());
}

Step::Outputs Step::launch(const nn::Batch& batch) {
  require(batch.inputs.size(0) >= options_.microbatches, "Step: {} samples cannot make {} microbatches",
          batch.inputs.size(0), options_.microbatches);
  ExpertParallel* experts = layout_->expert_parallel();
  const auto bounded = experts != nullptr ? experts->bound(options_.overlap) : nullptr;

  balancer_.forget();
  const Tensor scale = 1 / clamp(count_targets(batch), 1, std::numeric_limits<float>::max());
  const Executor::Job job{.batch = batch,
                          .microbatches = options_.microbatches,
                          .paired = options_.overlap && experts != nullptr,
                          .pass = {.step = optimizer_->steps(),
                                   .frames = {{.key = options_.seed}},
                                   .on_leaf_gradient = std::bind_front(&Step::see_gradient, this)},
                          .scale = scale};
  const auto watching = outsiders_.watch();
  const auto [loss, auxiliary] = Executor::run(*model_, *layout_, job);

  layout_->sum_across_stages();
  Outputs outputs{.sums = stack({loss * scale, auxiliary})};
  layout_->sum_over_processes(outputs.sums);
  Tensor overflowed;
  if (experts != nullptr) {
    outputs.excess = experts->excess();
    overflowed = relu(max(outputs.excess, 0));
  }
  optimizer_->step(overflowed);
  std::ranges::for_each(others_, &nn::Parameter::settle_gradient);
  if (!balancer_.empty()) outputs.max_load = balancer_.finish_step(optimizer_->applied());
  if (fp8_ != nullptr) fp8_->finish_step(optimizer_->applied());
  return outputs;
}

}  // namespace quern::dist
