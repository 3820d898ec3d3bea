// The ops of a dropless mixture of experts. Counts stay on the device, so a graph can capture all of them, and no
// result depends on the order in which threads run.
#pragma once

#include <quern/autograd/ops.h>

namespace quern {

/// x[T, H] times the transpose of weight[E, H], multiplied in the weight's dtype and given in f32, unrounded.
Tensor router_logits(const Tensor& x, const Tensor& weight);

/// The i32 [T, k] indices of the largest of each row of scores[T, E], largest first and ties to the lowest index.
/// They are distinct and in range whatever the scores: a NaN counts as less than every number.
Tensor top_k(const Tensor& scores, int64_t k);

/// How often each id in [0, limit) occurs in each row of ids[G, N], as i32 [G, limit]. Negative ids are left out.
Tensor count_ids(const Tensor& ids, int64_t limit);

/// One tensor for each expert. They and their gradients are used in place if they are evenly spaced in memory with
/// each up right after its gate, as parameters declared in the order gate, up, down, gate, ... are.
struct ExpertWeights {
  Tensors gate;  ///< [I, H]
  Tensors up;    ///< [I, H]
  Tensors down;  ///< [H, I]
};

/// y[t] = the sum over j of weights[t, j] * down(silu(gate x[t]) * up x[t]), by expert chosen[t, j], for x[T, H] and
/// [T, k] choices. A negative id means no expert, and a token with none may hold anything.
///
/// `max_rows`, by default T * k, is the room for pairs of a token and an expert. Pairs past it are ignored; while
/// there are none, it changes no bit of any result, and nor do tokens with no expert.
Tensor expert_mlp(const Tensor& x, const Tensor& chosen, const Tensor& weights, const ExpertWeights& experts,
                  int64_t max_rows = 0);

/// Where tokens go in a buffer that has `capacity` rows for each rank. All of it is i32.
struct RankRoutes {
  /// [ranks * capacity, k]: each row's experts as its rank numbers them; -1 for another rank's, and in padding.
  Tensor chosen;
  Tensor tokens;   ///< [ranks]: the rows that each rank needs, even past its capacity
  Tensor sources;  ///< [ranks * capacity]: each row's position in `places`, or -1
  Tensor places;   ///< [T, ranks]: each token's row for each rank, or -1
};

/// Gives a token one row for each rank that holds any of its experts chosen[T, k], in token order, while rows last.
RankRoutes route_to_ranks(const Tensor& chosen, int64_t ranks, int64_t experts_per_rank, int64_t capacity);
/// Copies x[T, W] to its rows of [ranks * capacity, W]. The padding is zero.
Tensor spread(const Tensor& x, const RankRoutes& routes);
/// The adjoint of `spread`: sums each token's rows of y, in f32 and in rank order. It does not read the padding.
Tensor collect(const Tensor& y, const RankRoutes& routes);

}  // namespace quern
