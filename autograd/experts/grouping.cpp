#include <algorithm>
#include <limits>

#include <quern/autograd/experts/grouping.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/kernels/routed_rows.h>
#include <quern/core/raw.h>

namespace quern {

Grouping Grouping::sort(const char* op, const Tensor& ids, int64_t groups, const GroupSizes& sizes) {
  const int64_t padding = std::min(groups, sizes.room) * (sizes.alignment - 1);
  const int64_t rows =
      sizes.capacity > 0 ? groups * sizes.capacity : (sizes.room + padding) / sizes.alignment * sizes.alignment;
  const int64_t most = std::max(ids.numel(), rows);
  require(most <= std::numeric_limits<int32_t>::max(), "{}: {} rows are too many to number in i32", op, most);
  const auto indices = [&](const Shape& shape) { return Tensor::empty(shape, DType::i32, ids.device()); };
  Grouping result{indices({groups}), indices({groups + 1}), indices(ids.shape()), indices({rows})};
  kernels::sort_into_groups(raw::contiguous(ids), sizes, result.counts, result.starts, result.places, result.sources);
  return result;
}

Tensor Grouping::spread(const Tensor& x) const {
  Tensor rows = Tensor::empty({sources.numel(), x.size(1)}, x.dtype(), x.device());
  kernels::spread_rows(raw::contiguous(x), places, rows);
  kernels::clear_padding(sources, rows);
  return rows;
}

void Grouping::collect(const Tensor& rows, const Tensor& out, const Tensor& addend) const {
  kernels::collect_rows(raw::contiguous(rows), places, addend, out);
}

Tensor Grouping::spread_pairs(const Tensor& values) const {
  const Grouping by_pair{.places = raw::reshape(places, {-1, 1}), .sources = sources};
  return raw::reshape(by_pair.spread(raw::reshape(values, {-1, 1})), {-1});
}

Tensor Grouping::collect_pairs(const Tensor& rows) const {
  const Grouping by_pair{.places = raw::reshape(places, {-1, 1})};
  const Tensor values = Tensor::empty(places.shape(), rows.dtype(), rows.device());
  by_pair.collect(raw::reshape(rows, {-1, 1}), raw::reshape(values, {-1, 1}));
  return values;
}

void require_choices(const char* op, const Tensor& chosen) {
  require_indices(op, chosen);
  require(chosen.rank() == 2 && chosen.numel() > 0, "{} needs [tokens, k] choices, and at least one, not {}", op,
          chosen);
}

}  // namespace quern
