#include <algorithm>

#include <quern/autograd/function.h>
#include <quern/autograd/pass.h>
#include <quern/autograd/reads.h>
#include <quern/core/storage.h>

namespace quern {

void Reads::see(const char* op, const Tensors& inputs, const Tensors& outputs) {
  if (is_first_run_) {
    for (const Tensor& x : inputs) {
      if (x) versions_.try_emplace(x.storage(), x.storage()->version());
      if (wants_gradient(x)) slots_.insert(x.origin().slot);
    }
  } else if (will_record(inputs)) {
    for (const Tensor& x : inputs) {
      require(!has_changed(x), "{}: {}, or what it is made of, was overwritten after the first run of a recomputation",
              op, x);
      require(!wants_gradient(x) || x.origin().tape == current_pass().tape || slots_.contains(x.origin().slot),
              "{}: a recomputation uses {}, which its first run did not; pass it as an input, not by reference", op, x);
    }
  } else if (std::ranges::any_of(inputs, [&](const Tensor& x) { return has_changed(x); })) {
    for (const Tensor& y : outputs) {
      if (y) from_changed_.insert(y.storage());
    }
  }
}

void Reads::see_auxiliary_loss(const Tensor& loss) {
  if (is_first_run_) {
    losses_.emplace_back(loss);
    if (outer_ != nullptr) outer_->see_auxiliary_loss(loss);
    return;
  }
  require(!losses_.empty(), "add_auxiliary_loss: a recomputation adds more losses than its first run did");
  losses_.front().require_same(loss);
  losses_.pop_front();
}

void Reads::end_second_run() const {
  require(losses_.empty(), "the first run added an auxiliary loss that the second did not, so it has no gradient");
}

void Reads::end_first_run() {
  outer_ = nullptr;
  is_first_run_ = false;
  std::erase_if(versions_, [](const auto& entry) { return entry.first.expired(); });
}

bool Reads::has_changed(const Tensor& x) const {
  if (!x) return false;
  const auto first = versions_.find(x.storage());
  return first != versions_.end() ? first->second != x.storage()->version() : from_changed_.contains(x.storage());
}

}  // namespace quern
