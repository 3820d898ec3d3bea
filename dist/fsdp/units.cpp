#include <algorithm>
#include <ranges>

#include <quern/dist/fsdp/units.h>

namespace quern::dist {
namespace {

constexpr size_t root = 0;

}  // namespace

void Units::add(nn::ModuleBase& module, std::vector<Bucket> buckets) {
  const size_t unit = units_.size();
  units_.push_back(std::make_shared<Unit>(Unit{std::move(buckets)}));
  module.add_hooks({
      .pre_forward = [this, unit](nn::Call& call) { pre_forward(unit, call); },
      .post_forward = [this, unit](nn::Call& call) { post_forward(unit, call); },
      .pre_backward = [this, unit](nn::Call& call) { pre_backward(unit, call); },
      .post_backward = [this, unit](nn::Call& call) { post_backward(unit, call); },
      .capturable = true,
      .sees_gradients = false,
      .outermost = true,
  });
}

void Units::pre_forward(size_t unit, nn::Call& call) {
  // A tape that one rank has kept may hold a lease on the root, and the ranks must agree on whether to gather.
  call.state = enter(unit, call.phase == Phase::recomputation ? backward_ : forward_, /*insist=*/unit == root);
}

void Units::post_forward(size_t unit, nn::Call& call) {
  if (unit == root) forward_.end();
  // Backward starts with the root, and follows a recomputation at once.
  const bool needed_next = call.recorded && !call.failed && (unit == root || call.phase == Phase::recomputation);
  if (!needed_next) call.state.reset();
}

void Units::pre_backward(size_t unit, nn::Call& call) {
  call.state = enter(unit, backward_, /*insist=*/false);
  for (Bucket& bucket : units_[unit]->buckets) bucket.open_gradients();
}

void Units::post_backward(size_t unit, nn::Call& call) {
  call.state.reset();
  if (unit == root) backward_.end();
  if (call.failed) {
    for (const auto& each : units_) std::ranges::for_each(each->buckets, &Bucket::abandon_gradients);
  } else if (!call.repeated) {
    Tensors buffers;
    for (Bucket& bucket : units_[unit]->buckets) {
      if (Tensor buffer = bucket.close_gradients(call.microbatch.is_last())) buffers.push_back(std::move(buffer));
    }
    if (!buffers.empty()) being_reduced_ = std::move(buffers);
  }
}

void Units::finish_gradients() {
  for (const auto& unit : units_) std::ranges::for_each(unit->buckets, &Bucket::finish_gradients);
  being_reduced_.clear();
  forward_.end();
  backward_.end();
}

void Units::mark_gradients_finished() {
  for (const auto& unit : units_) std::ranges::for_each(unit->buckets, &Bucket::mark_gradients_finished);
}

void Units::sum_across_stages() {
  std::map<std::string, Bucket*> shared;  // by name, since a weight may have another unit on another stage
  for (const auto& unit : units_) {
    for (Bucket& bucket : unit->buckets) {
      if (bucket.spans_stages()) shared[bucket.name()] = &bucket;
    }
  }
  std::ranges::for_each(shared | std::views::values, &Bucket::sum_across_stages);
}

void Units::Walk::end() {
  if (latest) followed_by.erase(*latest);
  latest.reset();
  visits.clear();
  prefetched.reset();
}

Units::Lease Units::enter(size_t unit, Walk& walk, bool insist) {
  Lease own = lease(unit, insist);
  if (walk.latest) walk.followed_by[*walk.latest] = unit;
  const Walk::Visit visit{unit, walk.visits[unit]++};
  walk.latest = visit;
  walk.prefetched.reset();
  if (const auto next = walk.followed_by.find(visit); next != walk.followed_by.end())
    walk.prefetched = lease(next->second, false);
  return own;
}

Units::Lease Units::lease(size_t unit, bool insist) {
  const std::shared_ptr<Unit>& target = units_[unit];
  Lease held = target->lease.lock();
  if (!held) {
    // A lease on a tape can outlive the model, so it owns what it will release.
    held = Lease(target.get(), [owner = target](Unit* /*unit*/) mutable {
      std::ranges::for_each(std::exchange(owner, nullptr)->buckets, &Bucket::release);
    });
    target->lease = held;
    peak_gathered_ = std::max(peak_gathered_, gathered());
  }
  for (Bucket& bucket : target->buckets) bucket.gather(insist);
  return held;
}

int64_t Units::gathered() const {
  return std::ranges::count_if(units_, [](const auto& unit) { return !unit->lease.expired(); });
}

}  // namespace quern::dist
