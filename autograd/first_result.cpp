#include <cmath>
#include <ranges>

#include <quern/autograd/first_result.h>
#include <quern/autograd/gradient.h>
#include <quern/autograd/ops.h>
#include <quern/autograd/pass.h>
#include <quern/core/graph.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

constexpr int64_t max_samples = 1024;
constexpr double tolerance = 1e-5;

Tensor sample_of(const Tensor& x) {
  if (!x || !is_floating(x.dtype()) || x.numel() == 0 || Graph::capturing()) return {};
  // Otherwise a kernel may round differently each time, and FP8 or a router can make much of that.
  if (x.device() != Device::cpu && !settings().deterministic) return {};
  const Tensor flat = raw::reshape(x, {-1});
  const int64_t gap = (x.numel() / max_samples + 1) | 1;  // odd, to meet all columns of the usual widths
  const Tensor view(flat.storage(), x.dtype(), {(x.numel() + gap - 1) / gap}, {gap * flat.strides()[0]}, flat.offset());
  Tensor sample = Tensor::empty(view.shape(), DType::f32, x.device());
  raw::copy(view, sample);
  return sample;
}

double relative_distance(std::span<const float> a, std::span<const float> b) {
  double difference = 0;
  double size = 0;
  for (const auto [x, y] : std::views::zip(a, b)) {
    if (!std::isfinite(x - y)) continue;
    difference += std::pow(x - y, 2);
    size += std::max(std::pow(x, 2), std::pow(y, 2));
  }
  return size > 0 ? std::sqrt(difference / size) : 0;
}

}  // namespace

FirstResult::FirstResult(const Tensor& result)
    : shape_(result.shape()),
      has_gradient_(wants_gradient(result) || result.origin().tape),
      sample_(sample_of(result)) {}

void FirstResult::require_same(const Tensor& second) const {
  require(second && second.shape() == shape_, "a result of shape {} came out as {} the second time", shape_, second);
  require(!has_gradient_ || wants_gradient(second) || second.origin().tape,
          "the result {} had a gradient the first time, and has none the second", second);
  const Tensor again = sample_ ? sample_of(second) : Tensor();
  if (!again) return;
  const std::string_view module = current_pass().frames.back().path;
  auto name = fmt::format("{}{}{}", second, module.empty() ? "" : " of ", module);
  concat({sample_, again}).when_ready([name = std::move(name)](std::span<const float> both) {
    const double distance = relative_distance(both.first(both.size() / 2), both.last(both.size() / 2));
    require(distance <= tolerance,
            "recompute: the result {} differs by {:.2g}% in its second run, so its gradient is wrong; what it depends "
            "on must not change between forward and backward",
            name, 100 * distance);
  });
}

}  // namespace quern
