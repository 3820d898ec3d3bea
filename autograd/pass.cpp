#include <quern/autograd/pass.h>

namespace quern {
namespace {

thread_local Pass* current = nullptr;

}  // namespace

Phase Pass::phase() const {
  if (recomputing) return Phase::recomputation;
  return training ? Phase::training : Phase::evaluation;
}

Pass& current_pass() {
  thread_local Pass own;
  return current != nullptr ? *current : own;
}

PassScope::PassScope(Pass& pass) : current_(current, &pass) {}

MicrobatchScope::MicrobatchScope(int64_t index, int64_t count)
    : microbatch_(current_pass().microbatch, {.index = index, .count = count}) {
  require(index >= 0 && index < count, "there is no microbatch {} of {}; they count from 0", index, count);
  current_pass().microbatch.share = 1 / static_cast<double>(count);
}

}  // namespace quern
