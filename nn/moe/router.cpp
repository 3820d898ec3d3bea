#include <algorithm>
#include <limits>

#include <quern/autograd/experts.h>
#include <quern/nn/moe/router.h>

namespace quern::nn {
namespace {

/// Sigmoids can all underflow to zero.
Tensor normalized(const Tensor& scores) { return scores / (sum(scores, 1, true) + 1e-20); }

/// The scores of each token's best groups, and minus infinity for the others.
Tensor within_best_groups(const Tensor& scores, int64_t groups, int64_t kept) {
  const int64_t tokens = scores.size(0);
  const int64_t size = scores.size(1) / groups;
  const Tensor rows = reshape(scores, {tokens * groups, size});
  const Tensor merits = sum(gather(rows, 1, top_k(rows, std::min<int64_t>(2, size))), 1);
  const Tensor is_kept = count_ids(top_k(reshape(merits, {tokens, groups}), kept), groups);
  const Tensor never = Tensor::full({}, -std::numeric_limits<double>::infinity(), DType::f32, scores.device());
  return reshape(where(reshape(is_kept, {tokens * groups, 1}), rows, never), scores.shape());
}

/// For real[sequences, seq], which is 0 at padding and 1 elsewhere: the factors [sequences, 1] that turn a mean
/// over each whole sequence, with zeros for padding, into one over its real tokens.
Tensor inverse_fill(const Tensor& real) {
  const auto seq = static_cast<double>(real.size(1));
  return seq / clamp(sum(real, 1, true), 1, seq);
}

}  // namespace

Router::Router(int64_t experts, int64_t width, const RouterOptions& options)
    : options_(options), weight_(add_parameter("weight", {experts, width}, options.init)) {
  require(options.kept_groups > 0 && options.kept_groups <= options.groups && experts % options.groups == 0,
          "Router: cannot keep {} of {} equal groups of {} experts", options.kept_groups, options.groups, experts);
  const int64_t candidates = experts / options.groups * options.kept_groups;
  require(options.k > 0 && options.k <= candidates, "Router: cannot choose {} of {} experts", options.k, candidates);
  require(options.bias || options.bias_update_rate == 0, "Router: bias_update_rate is {}, but there is no bias",
          options.bias_update_rate);
  if (options.bias) bias_ = add_state("e_score_correction_bias", {experts}, Init::constant(0));
  declare_capturable();
}

Routing Router::forward(const Tensor& x, const Tensor& positions) {
  require(x.rank() >= 2 && x.numel() > 0, "{} takes [..., seq, width] with at least one token, not {}", label(), x);
  require(!positions || positions.shape() == x.shape().without(-1), "{}: the positions {} do not fit {}", label(),
          positions, x);
  const Tensor logits = router_logits(reshape(x, {-1, x.size(-1)}), weight_);
  const Tensor scores = options_.scoring == Scoring::softmax ? softmax(logits) : sigmoid(logits);
  const Tensor chosen = choose(detach(scores));
  Tensor sent = chosen;
  Tensor real;
  if (positions) {
    real = clamp(cast(reshape(positions, {-1, x.size(-2)}), DType::f32) + 1, 0, 1);
    sent = cast((cast(chosen, DType::f32) + 1) * reshape(real, {-1, 1}) - 1, DType::i32);
  }

  if (current_pass().training) {
    if (options_.balance_loss_coef != 0) add_auxiliary_loss(balance_loss(scores, sent, real, x.size(-2)));
    if (options_.z_loss_coef != 0) {
      const Tensor log_sums = logsumexp(logits, 1);
      const Tensor squares = log_sums * log_sums;
      add_auxiliary_loss(mean(real ? reshape(squares, real.shape()) * (real * inverse_fill(real)) : squares) *
                         options_.z_loss_coef);
    }
  }

  Tensor weights = gather(scores, 1, chosen);
  if (options_.normalize) weights = normalized(weights);
  return {sent, options_.scale == 1 ? weights : weights * options_.scale};
}

Tensor Router::choose(const Tensor& scores) const {
  const Tensor biased = bias_ ? scores + bias_ : scores;
  const bool limited = options_.kept_groups < options_.groups;
  return top_k(limited ? within_best_groups(biased, options_.groups, options_.kept_groups) : biased, options_.k);
}

/// Taken for each sequence and then averaged, so that how a step is cut into microbatches and ranks cannot change it.
Tensor Router::balance_loss(const Tensor& scores, const Tensor& chosen, const Tensor& real, int64_t seq) const {
  const int64_t sequences = scores.size(0) / seq;
  const Tensor shares = options_.scoring == Scoring::softmax ? scores : normalized(scores);
  const Tensor counts = cast(count_ids(reshape(chosen, {sequences, -1}), experts()), DType::f32);
  Tensor by_sequence = reshape(shares, {sequences, seq, experts()});
  if (real) by_sequence = by_sequence * unsqueeze(real * pow(inverse_fill(real), 2), 2);
  const Tensor total = sum(counts * sum(by_sequence, 1));
  return total *
         (options_.balance_loss_coef * static_cast<double>(experts()) / static_cast<double>(sequences * seq * seq));
}

}  // namespace quern::nn
