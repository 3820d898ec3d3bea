#include <quern/autograd/experts.h>
#include <quern/autograd/experts/grouping.h>
#include <quern/autograd/function.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/kernels/routing.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

/// All that moving rows needs. Nothing writes to it again.
Grouping grouping_of(const char* op, const RankRoutes& routes) {
  require(routes.places && routes.sources, "{} needs routes from route_to_ranks", op);
  return {.places = routes.places, .sources = routes.sources};
}

/// `list` has an entry for each row.
void require_rows(const char* op, const Tensor& x, const Tensor& list) {
  require_floating(op, x);
  require_same_device(op, x, {list});
  const int64_t rows = list.size(0);
  require(x.rank() == 2 && x.size(0) == rows, "{}: the routes are for a matrix of {} rows, not {}", op, rows, x);
}

}  // namespace

RankRoutes route_to_ranks(const Tensor& chosen, int64_t ranks, int64_t experts_per_rank, int64_t capacity) {
  require_choices("route_to_ranks", chosen);
  require(ranks > 0 && experts_per_rank > 0 && capacity > 0,
          "route_to_ranks: {} ranks, {} experts on each and a capacity of {} must all be positive", ranks,
          experts_per_rank, capacity);
  const Tensor dense = raw::contiguous(chosen);
  const Tensor needs = Tensor::empty({chosen.size(0), ranks}, DType::i32, chosen.device());
  kernels::find_owners(dense, experts_per_rank, needs);

  const Grouping grouping = Grouping::sort("route_to_ranks", needs, ranks, {.capacity = capacity});
  const Tensor local = Tensor::empty({ranks, capacity, chosen.size(1)}, DType::i32, chosen.device());
  kernels::localize_choices(dense, grouping.sources, experts_per_rank, local);
  return {
      .chosen = raw::as_rows(local), .tokens = grouping.counts, .sources = grouping.sources, .places = grouping.places};
}

Tensor spread(const Tensor& x, const RankRoutes& routes) {
  const Grouping grouping = grouping_of("spread", routes);
  require_rows("spread", x, routes.places);
  return record("spread", {x}, grouping.spread(x), [grouping](const Tensor& dy, Slots dx) {
    dx[0]->write(dy.dtype(), [&](const Tensor& out, const Tensor& addend) { grouping.collect(dy, out, addend); });
  });
}

Tensor collect(const Tensor& y, const RankRoutes& routes) {
  const Grouping grouping = grouping_of("collect", routes);
  require_rows("collect", y, routes.sources);
  const Tensor x = Tensor::empty({routes.places.size(0), y.size(1)}, y.dtype(), y.device());
  grouping.collect(y, x);
  return record("collect", {y}, x, [grouping](const Tensor& dx, Slots dy) { dy[0]->add(grouping.spread(dx)); });
}

}  // namespace quern
