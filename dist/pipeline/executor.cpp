#include <algorithm>
#include <ranges>

#include <quern/autograd/tape.h>
#include <quern/core/raw.h>
#include <quern/dist/comm/communicator.h>
#include <quern/dist/fsdp/call_order.h>
#include <quern/dist/interleave.h>
#include <quern/dist/pipeline/executor.h>

namespace quern::dist {

Executor::Executor(nn::Model& model, const ShardedModel& layout, const Job& job)
    : model_(model),
      layout_(layout),
      job_(job),
      pipeline_(layout.mesh().group({Axis::stage}, "pipeline")),
      stream_(Stream::current(layout.mesh().world().device())),
      chunks_(std::max<int64_t>(std::ssize(layout.chunk_bounds()) - 1, 1)) {}

Executor::Result Executor::run(nn::Model& model, const ShardedModel& layout, const Job& job) {
  Executor executor(model, layout, job);
  layout.call_order().run_schedule([&] { executor.run_schedule(); });
  return {executor.total(executor.losses_), executor.total(executor.auxiliary_losses_)};
}

void Executor::run_schedule() {
  const ScheduleSpec spec{.stages = pipeline_.size(),
                          .virtual_stages = static_cast<int>(chunks_ / pipeline_.size()),
                          .microbatches = job_.microbatches,
                          .paired = job_.paired,
                          .forward_only = !job_.scale};
  for (const Action& action : make_schedule(spec, pipeline_.rank())) {
    communicate(action);
    const auto run_forward = [&] {
      if (action.forward) forward(*action.forward);
    };
    const auto run_backward = [&] {
      if (action.backward) backward(*action.backward);
    };
    if (action.forward && action.backward) {
      interleave(run_backward, run_forward);
    } else {
      run_forward();
      run_backward();
    }
  }
}

void Executor::communicate(const Action& action) {
  if (action.sends.empty() && action.receives.empty()) return;
  const StreamScope scope(pipeline_.stream());
  std::vector<Message> sends;
  sends.reserve(action.sends.size());
  std::vector<Message> receives;
  // Held until the next exchange, or the compute that follows would reuse their memory and wait for this one.
  being_sent_.clear();
  for (const auto& [peer, gradient, task] : action.sends) {
    sends.push_back({being_sent_.emplace_back(std::move(outbox_.extract({gradient, task}).mapped())), peer});
  }
  for (const auto& [peer, gradient, task] : action.receives) {
    const Tensor room = Tensor::empty(link_shape(task.microbatch), layout_.dtype(), stream_.device());
    receives.push_back({inbox_[{gradient, task}] = room, peer});
  }
  pipeline_.exchange(sends, receives, "send_receive");
}

void Executor::forward(const Task& task) {
  const Mesh& mesh = layout_.mesh();
  const auto [begin, end] = rows_of(task.microbatch);
  const int64_t rows = job_.batch.inputs.size(0);
  Pass pass = job_.pass;
  pass.microbatch = {
      .index = task.microbatch,
      .count = job_.microbatches,
      .share = static_cast<double>(end - begin) / static_cast<double>(rows * mesh.size(Mesh::data_axes())),
      .first_sample = mesh.index(Mesh::data_axes()) * rows + begin,
      .samples = end - begin,
      .among_ranks = true};
  const PassScope pass_scope(pass);
  const StreamScope stream_scope(stream_);
  if (job_.scale) pass.tape = std::make_shared<Tape>();

  nn::Batch batch = part_of(task.microbatch);
  Flight flight;
  if (chunks_ > 1) batch.stage = {layout_.chunk_bounds()[task.chunk], layout_.chunk_bounds()[task.chunk + 1]};
  if (task.chunk > 0) {
    const Tensor input = std::move(inbox_.extract({false, task}).mapped());
    flight.input_gradient = GradientSlot::of_result(input);
    batch.stage.input = input.with_origin({.slot = flight.input_gradient});
  }
  flight.output = model_(batch);
  require(chunks_ == 1 || std::ranges::none_of(model_.hooks(), &nn::InstalledHooks::intervened),
          "a hook on the root replaced a tensor or added a loss, but in a pipeline it fires for each chunk of links; "
          "hook the module that it is meant for");

  if (task.chunk + 1 == chunks_) {
    require(flight.output && flight.output.numel() == 1, "a model must give its summed loss, one value, not {}",
            flight.output);
    losses_[task] = raw::cast(raw::reshape(flight.output, {}), DType::f32);
  } else {
    require(flight.output.shape() == link_shape(task.microbatch) && flight.output.dtype() == layout_.dtype(),
            "link {} gives {}, but links must pass on {}{}", batch.stage.last - 1, flight.output, layout_.dtype(),
            link_shape(task.microbatch));
    outbox_[{false, {task.chunk + 1, task.microbatch}}] = raw::contiguous(flight.output);
  }
  if (pass.auxiliary_loss) auxiliary_losses_[task] = pass.auxiliary_loss;
  // Auxiliary losses need their backward even if the output wants none.
  if (pass.auxiliary_loss && pass.tape) flight.output = with_backward(flight.output);
  if (job_.scale) flights_[task] = std::move(flight);
}

void Executor::backward(const Task& task) {
  Pass pass{.on_leaf_gradient = job_.pass.on_leaf_gradient};
  const PassScope pass_scope(pass);
  const Flight flight = std::move(flights_.extract(task).mapped());
  const Tensor gradient = task.chunk + 1 == chunks_ ? raw::reshape(job_.scale, flight.output.shape())
                                                    : std::move(inbox_.extract({true, task}).mapped());
  // The first chunk of a pipeline may be wholly frozen.
  if (task.chunk + 1 == chunks_ || wants_gradient(flight.output)) quern::backward({flight.output}, {gradient});
  if (task.chunk == 0) return;

  const Tensor found = flight.input_gradient->take();
  outbox_[{true, {task.chunk - 1, task.microbatch}}] =
      found ? raw::contiguous(found) : Tensor::zeros(link_shape(task.microbatch), layout_.dtype(), stream_.device());
}

/// Near-equal parts, the larger first.
std::pair<int64_t, int64_t> Executor::rows_of(int64_t microbatch) const {
  const int64_t rows = job_.batch.inputs.size(0);
  const auto start = [&](int64_t i) { return i * (rows / job_.microbatches) + std::min(i, rows % job_.microbatches); };
  return {start(microbatch), start(microbatch + 1)};
}

nn::Batch Executor::part_of(int64_t microbatch) const {
  const std::pair rows = rows_of(microbatch);
  return job_.batch.map([&](const Tensor& x) { return raw::slice(x, 0, rows.first, rows.second); });
}

Shape Executor::link_shape(int64_t microbatch) const {
  return dynamic_cast<const nn::Chain&>(model_).link_shape(part_of(microbatch));
}

/// In the order of the tasks, which no schedule changes.
Tensor Executor::total(const std::map<Task, Tensor>& values) const {
  const auto list = values | std::views::values | std::ranges::to<Tensors>();
  if (list.empty()) return Tensor::zeros({}, DType::f32, stream_.device());
  return list.size() == 1 ? list.front() : sum(stack(list));
}

}  // namespace quern::dist
