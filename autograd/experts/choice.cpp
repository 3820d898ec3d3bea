#include <quern/autograd/experts.h>
#include <quern/autograd/function.h>
#include <quern/autograd/ops/checks.h>
#include <quern/autograd/ops/gemm.h>
#include <quern/core/kernels/routing.h>
#include <quern/core/raw.h>

namespace quern {

Tensor router_logits(const Tensor& x, const Tensor& weight) {
  require_floating("router_logits", x);
  require_floating("router_logits", weight);
  require_same_device("router_logits", x, {weight});
  require(x.rank() == 2 && weight.rank() == 2 && x.size(1) == weight.size(1),
          "router_logits: the input {} does not fit the weight {}", x, weight);
  const Tensor input = cast(x, weight.dtype());
  const Tensor y = Tensor::empty({x.size(0), weight.size(0)}, DType::f32, x.device());
  gemm(input, raw::transpose(weight), y);

  const Saved rows = wants_gradient(weight) ? Saved(input) : Saved();
  return record("router_logits", {input, weight}, y, [rows, matrix = Saved(weight)](const Tensor& gradient, Slots dx) {
    const Tensor dy = raw::cast(gradient, (*matrix).dtype());
    if (dx[0]) dx[0]->write([&](const Tensor& out, const Tensor& addend) { gemm(dy, *matrix, out, addend); });
    if (dx[1]) {
      dx[1]->write([&](const Tensor& out, const Tensor& addend) { gemm(raw::transpose(dy), *rows, out, addend); });
    }
  });
}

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

}  // namespace quern
