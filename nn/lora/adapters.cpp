// All the A matrices meet the input in one product. Each B's product joins its columns of the result as the GEMM's
// addend, so no tensor as wide as the result is made, and the columns of a part without an adapter are not touched.
#include <ranges>

#include <quern/autograd/function.h>
#include <quern/autograd/fused.h>
#include <quern/autograd/ops/gemm.h>
#include <quern/core/raw.h>
#include <quern/nn/lora/adapters.h>

namespace quern::nn {
namespace {

/// One adapter's B, and which columns it reads and writes.
struct Expansion {
  Saved b;
  int64_t first_narrow = 0;
  int64_t first_wide = 0;

  Tensor narrow(const Tensor& x) const {
    return raw::slice(raw::as_rows(x), 1, first_narrow, first_narrow + (*b).size(1));
  }
  Tensor wide(const Tensor& y) const { return raw::slice(raw::as_rows(y), 1, first_wide, first_wide + (*b).size(0)); }
};

struct ExpandBackward {
  Saved hidden;
  std::vector<Expansion> parts;

  /// The slots are the result's, the hidden values' and each B's.
  void operator()(const Tensor& gradient, Slots slots) const {
    const Tensor dy = raw::as_rows(gradient);
    if (slots[0]) slots[0]->add(gradient);
    if (slots[1]) {
      slots[1]->write([&](const Tensor& out, const Tensor& addend) {
        for (const Expansion& part : parts)
          gemm(part.wide(dy), *part.b, part.narrow(out), addend ? part.narrow(addend) : Tensor());
      });
    }
    for (size_t i = 0; i < parts.size(); ++i) {
      if (!slots[2 + i]) continue;
      slots[2 + i]->write([&](const Tensor& out, const Tensor& addend) {
        gemm(raw::transpose(parts[i].wide(dy)), parts[i].narrow(*hidden), out, addend);
      });
    }
  }
};

}  // namespace

Tensor Adapters::add_to(const Tensor& y, const Tensor& x) const {
  const auto as = parts | std::views::transform(&Adapter::a) | std::ranges::to<Tensors>();
  const Tensor unscaled = joint_linear(quern::dropout(x, dropout), as);
  const double scale = alpha / static_cast<double>(as.front().size(0));
  const Tensor hidden = scale == 1 ? unscaled : unscaled * scale;

  Tensors inputs{y, hidden};
  ExpandBackward backward{Saved(hidden)};
  for (int64_t first_narrow = 0; const Adapter& adapter : parts) {
    const Tensor& b = inputs.emplace_back(adapter.b);
    const Expansion& part = backward.parts.emplace_back(Expansion{Saved(b), first_narrow, adapter.first_column});
    gemm(part.narrow(hidden), raw::transpose(b), part.wide(y), part.wide(y));
    first_narrow += b.size(1);
  }
  return record("lora", inputs, detach(y), std::move(backward));
}

}  // namespace quern::nn
