#include <quern/autograd/experts.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/kernels/routing.h>
#include <quern/core/raw.h>

namespace quern {

Tensor top_k(const Tensor& scores, int64_t k) {
  require_floating("top_k", scores);
  require(scores.rank() == 2 && k > 0 && k <= scores.size(1), "top_k: cannot choose {} from each row of {}", k, scores);
  Tensor chosen = Tensor::empty({scores.size(0), k}, DType::i32, scores.device());
  kernels::top_k(raw::contiguous(raw::cast(scores, DType::f32)), chosen);
  return chosen;
}

Tensor count_ids(const Tensor& ids, int64_t limit) {
  require_indices("count_ids", ids);
  require(ids.rank() == 2 && limit > 0, "count_ids: cannot count ids below {} in each row of {}", limit, ids);
  if (ids.numel() == 0) return Tensor::zeros({ids.size(0), limit}, DType::i32, ids.device());
  Tensor counts = Tensor::empty({ids.size(0), limit}, DType::i32, ids.device());
  kernels::count_ids(raw::contiguous(ids), counts);
  return counts;
}

void add_counts(const Tensor& total, const Tensor& counts) {
  require_indices("add_counts", total);
  require_indices("add_counts", counts);
  require(total.shape() == counts.shape(), "add_counts: {} does not fit the total {}", counts, total);
  const Tensor dense = raw::contiguous(total);
  kernels::add_counts(raw::contiguous(counts), dense);
  if (!total.is_contiguous()) raw::copy(dense, total);
}

}  // namespace quern
