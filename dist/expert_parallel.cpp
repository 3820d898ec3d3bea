#include <algorithm>
#include <cmath>

#include <quern/autograd/experts.h>
#include <quern/core/portable.h>
#include <quern/core/raw.h>
#include <quern/dist/comm/transport.h>
#include <quern/dist/expert_parallel.h>
#include <quern/dist/interleave.h>

namespace quern::dist {
namespace {

/// Buffers that have been too large for this many steps shrink.
constexpr int64_t shrink_interval = 200;

void do_postponed_work() {
  if (auto& postponed = current_pass().postponed) {
    for (const auto& work : std::exchange(*postponed, {})) work();
  }
}

/// Absent tensors stay absent. The outgoing ones live until the other pass has had its turn, or it would reuse their
/// memory and so wait for the transfer.
Tensors transfer(Communicator& group, Tensors tensors) {
  Tensors outgoing;
  for (const Tensor& x : tensors) {
    if (x) outgoing.push_back(raw::contiguous(x));
  }
  const Tensors incoming = group.all_to_all(outgoing);
  do_postponed_work();
  yield_to_other_pass();
  for (size_t next = 0; Tensor& x : tensors) {
    if (x) x = incoming[next++];
  }
  return tensors;
}

/// It is its own adjoint.
Tensors all_to_all(Communicator& group, const Tensors& tensors) {
  return record("all_to_all", tensors, transfer(group, tensors), [&group](Tensors dy, Slots dx) {
    for (size_t i = 0; i < dx.size(); ++i) dy[i] = dx[i] ? dy[i] : Tensor();
    dy = transfer(group, std::move(dy));
    for (size_t i = 0; i < dx.size(); ++i) {
      if (dy[i]) dx[i]->add(dy[i]);
    }
  });
}

/// The chance that k distinct experts, drawn evenly, include one of a given rank's.
double chance_of_visit(int64_t experts, int64_t on_rank, int64_t k) {
  double misses = 1;
  for (int64_t j = 0; j < std::min(k, experts); ++j) {
    misses *= static_cast<double>(std::max<int64_t>(experts - on_rank - j, 0)) / static_cast<double>(experts - j);
  }
  return 1 - misses;
}

}  // namespace

ExpertShare own_share(const nn::Experts& experts, const Mesh& mesh) {
  const int ep = mesh.size({Axis::expert});
  if (experts.count() % ep != 0)
    reject("ep {} does not divide the {} experts of {}", ep, experts.count(), experts.label());
  const int64_t count = experts.count() / ep;
  return {mesh.index({Axis::expert}) * count, count};
}

ExpertParallel::ExpertParallel(nn::ModuleBase& model, const Mesh& mesh)
    : group_(mesh.group({Axis::expert}, "experts")), everyone_(mesh.world().transport().everyone()) {
  const auto enter_backward = [this, world = mesh.world()](nn::Call& call) {
    // Or the exchanges of two calls could meet, where ranks use the results of different ones.
    world.transport().agree_in_stage({"runs the backward of " + call.module.label()});
    // A backward with no partner hides its tokens' way home under its own weights' gradients.
    if (excess_ && overlap_ && !has_other_pass()) current_pass().postponed.emplace();
  };
  const auto catch_up = [](nn::Call& call) {
    const ScopeExit end([] { current_pass().postponed.reset(); });
    if (!call.failed) do_postponed_work();
  };
  for (nn::ModuleBase* module : model.modules()) {
    auto* experts = dynamic_cast<nn::Experts*>(module);
    if (experts == nullptr) continue;
    const auto [first, count] = own_share(*experts, mesh);
    experts->restrict_to(first, count);
    const Layer layer{*experts, count, std::ssize(rooms_) / 2,
                      std::ranges::any_of(experts->parameters(), &nn::Parameter::trainable)};
    rooms_.resize(rooms_.size() + 2);
    experts->add_hooks({.pre_forward = [this, layer](nn::Call& call) { dispatch(layer, call); },
                        .post_forward = [this, layer](nn::Call& call) { combine(layer, call); },
                        .pre_backward = enter_backward,
                        .post_backward = catch_up,
                        .capturable = true,
                        .sees_gradients = false,
                        .innermost = true});
  }
}

void ExpertParallel::dispatch(const Layer& layer, nn::Call& call) {
  const Tensor& x = call.inputs[0];
  const Tensor& chosen = call.inputs[1];
  const Tensor& weights = call.inputs[2];
  require(x.rank() == 2 && chosen.rank() == 2 && chosen.size(0) == x.size(0) && weights.shape() == chosen.shape(),
          "{}: {}, {} and {} are not [tokens, width] and twice [tokens, k]", call.module.label(), x, chosen, weights);
  const int64_t tokens = chosen.size(0);
  const int64_t k = chosen.size(1);

  const double visits = static_cast<double>(tokens) * chance_of_visit(layer.experts.count(), layer.on_rank, k);
  const int64_t slots = excess_ ? capacity(2 * layer.index, visits, tokens) : tokens;
  const RankRoutes routes = route_to_ranks(chosen, group_.size(), layer.on_rank, slots);
  if (excess_) note_need(2 * layer.index, max(cast(routes.tokens, DType::f32), 0), slots);
  call.inputs = all_to_all(group_, {spread(x, routes), routes.chosen, spread(weights, routes)});
  call.state = routes;

  const Tensor pairs = sum(cast(count_ids(reshape(call.inputs[1], {1, -1}), layer.on_rank), DType::f32));
  const int64_t most = group_.size() * tokens * k;
  const int64_t rows = excess_ ? capacity(2 * layer.index + 1, static_cast<double>(tokens * k), most)
                               : std::min(most, round_up(std::llround(Room::margin * pairs.item()) + 1, 1024));
  if (excess_) note_need(2 * layer.index + 1, pairs, rows);
  current_pass().economy.expert_rows = rows;
}

void ExpertParallel::combine(const Layer& layer, nn::Call& call) {
  const std::any routes = std::exchange(call.state, {});
  current_pass().economy.expert_rows = 0;
  if (call.failed) return;
  // A rank whose own experts are all frozen still takes part in the backward of the others'.
  if (call.recorded && layer.trainable) call.outputs = {with_backward(call.outputs.front())};
  call.outputs = {collect(all_to_all(group_, call.outputs).front(), std::any_cast<const RankRoutes&>(routes))};
}

int64_t ExpertParallel::capacity(int64_t buffer, double even_need, int64_t most) const {
  return std::min(most, static_cast<int64_t>(std::ceil(rooms_[buffer].size * even_need)));
}

void ExpertParallel::note_need(int64_t buffer, const Tensor& need, int64_t capacity) const {
  if (current_pass().recomputing) return;
  const Tensor worst = raw::slice(excess_, 0, buffer, buffer + 1);
  const auto size = static_cast<double>(capacity);
  raw::copy(maximum(worst, (need - size) / size), worst);
}

std::unique_ptr<Override<Tensor>> ExpertParallel::bound(bool overlap) {
  overlap_ = overlap;
  return std::make_unique<Override<Tensor>>(
      excess_, Tensor::full({std::ssize(rooms_)}, -1, DType::f32, group_.stream().device()));
}

Tensor ExpertParallel::excess() const {
  everyone_.all_reduce(excess_, Reduction::max);
  return excess_;
}

bool ExpertParallel::adapt(const std::vector<float>& excess) {
  const bool overflowed = std::ranges::max(excess) > 0;
  const bool may_shrink = !overflowed && ++steps_ % shrink_interval == 0;
  for (size_t i = 0; i < rooms_.size(); ++i) {
    Room& room = rooms_[i];
    room.recent_need = std::max(room.recent_need, room.size * (1 + excess[i]));
    const double fitting = Room::margin * std::max(room.recent_need, 1.0);
    // Each change costs a new capture, so an overflow also widens the buffers that came close.
    if ((overflowed && fitting > room.size) || (may_shrink && Room::margin * fitting < room.size)) {
      room.size = fitting;
      ++generation_;
    }
    if (may_shrink) room.recent_need = 0;
  }
  return overflowed;
}

}  // namespace quern::dist
