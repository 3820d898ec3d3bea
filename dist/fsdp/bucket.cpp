#include <quern/core/raw.h>
#include <quern/dist/fsdp/bucket.h>

namespace quern::dist {

void Bucket::gather(bool insist) {
  const Tensor& kept = flat_.kept_values();
  const std::pair now{flat_.version(), groups_.transport.epoch()};
  if (groups_.gather.size() > 1 && (now != gathered_at_ || (!kept && (insist || !whole_values_)))) {
    const StreamScope scope(groups_.gather.stream());
    const Tensor& shard = flat_.value_shard();
    whole_values_ = kept ? kept : Tensor::empty({flat_.size()}, shard.dtype(), shard.device());
    const auto unchecked = groups_.transport.skip_checks(groups_.uneven);
    groups_.gather.all_gather(shard, whole_values_);
    gathered_at_ = now;
  }
  flat_.bind_values(kept ? kept : whole_values_);
}

void Bucket::release() {
  flat_.bind_values({});
  whole_values_ = {};
}

void Bucket::open_gradients() {
  if (!flat_.trainable() || whole_gradient_) return;
  if (!owes_sums_ && flat_.any_gradient_written()) count_totals_once();
  owes_sums_ = true;

  whole_gradient_ = flat_.kept_gradients();
  if (!whole_gradient_) {
    shard_has_sum_ = flat_.any_gradient_written();
    if (shard_has_sum_) {
      for (const nn::Parameter& parameter : flat_.parameters()) parameter.settle_gradient();
    }
    flat_.set_gradients_written(false);
    const StreamScope scope(groups_.reduce.stream());
    whole_gradient_ = Tensor::empty({flat_.size()}, DType::f32, flat_.gradient_shard().device());
  }
  flat_.bind_gradients(whole_gradient_);
}

/// More gradient is coming after a full reduction. The next one is right if each total so far stands on one rank only.
void Bucket::count_totals_once() {
  const Tensor& kept = flat_.kept_gradients();
  const Tensor& shard = flat_.gradient_shard();
  if (groups_.replicas.rank() > 0 || groups_.stages.rank() > 0) raw::fill(shard, 0);
  if (!kept) return;
  raw::fill(raw::slice(kept, 0, 0, shard.offset()), 0);
  raw::fill(raw::slice(kept, 0, shard.offset() + shard.numel(), kept.numel()), 0);
}

Tensor Bucket::close_gradients(bool last_microbatch) {
  if (!whole_gradient_) return {};
  flat_.complete_gradients();
  flat_.bind_gradients({});
  if (!flat_.kept_gradients()) scatter_whole_gradient();
  // Other stages reach their last backward at other times, so a sum with them waits for the end of the step.
  if (last_microbatch && !spans_stages()) finish_gradients();
  return std::exchange(whole_gradient_, {});
}

void Bucket::scatter_whole_gradient() {
  const Tensor sum = shard_has_sum_ ? flat_.own_part(whole_gradient_) : flat_.gradient_shard();
  const auto unchecked = groups_.transport.skip_checks(groups_.uneven);
  groups_.reduce.reduce_scatter(whole_gradient_, sum);
  const StreamScope scope(groups_.reduce.stream());
  if (shard_has_sum_) raw::add_to(flat_.gradient_shard(), sum);
}

void Bucket::abandon_gradients() {
  if (!whole_gradient_) return;
  flat_.bind_gradients({});
  if (!flat_.kept_gradients()) flat_.set_gradients_written(shard_has_sum_);
  whole_gradient_ = {};
}

void Bucket::finish_gradients() {
  if (!owes_sums_) return;
  owes_sums_ = false;
  const Tensor& shard = flat_.gradient_shard();
  const auto unchecked = groups_.transport.skip_checks(groups_.uneven);
  if (flat_.kept_gradients() && groups_.reduce.size() > 1) groups_.reduce.reduce_scatter(flat_.kept_gradients(), shard);
  groups_.replicas.all_reduce(shard);
}

void Bucket::sum_across_stages() {
  if (!owes_sums_) {  // no backward of this stage came here, so it adds zeros
    open_gradients();
    close_gradients(false);
  }
  finish_gradients();
  const auto unchecked = groups_.transport.skip_checks(groups_.uneven);
  groups_.stages.all_reduce(flat_.gradient_shard());
}

}  // namespace quern::dist
