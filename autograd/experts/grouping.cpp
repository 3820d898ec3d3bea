#include <algorithm>
#include <limits>

#include <quern/autograd/experts/grouping.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/kernels/routed_rows.h>
#include <quern/core/kernels/routing.h>
#include <quern/core/raw.h>

namespace quern {

Grouping Grouping::sort(const char* op, const Tensor& ids, int64_t groups, int64_t rows, int64_t capacity) {
  const int64_t most = std::max(ids.numel(), rows);
  require(most <= std::numeric_limits<int32_t>::max(), "{}: {} rows are too many to number in i32", op, most);
  const auto indices = [&](const Shape& shape) { return Tensor::empty(shape, DType::i32, ids.device()); };
  Grouping result{indices({groups}), indices({groups + 1}), indices(ids.shape()), indices({rows})};
  kernels::sort_into_groups(raw::contiguous(ids), capacity, result.counts, result.starts, result.places,
                            result.sources);
  return result;
}

Tensor Grouping::spread(const Tensor& x) const {
  Tensor rows = Tensor::empty({sources.numel(), x.size(1)}, x.dtype(), x.device());
  kernels::spread_rows(raw::contiguous(x), places, rows);
  return rows;
}

void Grouping::collect(const Tensor& rows, const Tensor& out, const Tensor& addend) const {
  kernels::collect_rows(raw::contiguous(rows), places, addend, out);
}

void require_choices(const char* op, const Tensor& chosen) {
  require_indices(op, chosen);
  require(chosen.rank() == 2 && chosen.numel() > 0, "{} needs [tokens, k] choices, and at least one, not {}", op,
          chosen);
}

}  // namespace quern
