#include <algorithm>
#include <atomic>
#include <map>
#include <ranges>

#include <quern/autograd/blame.h>
#include <quern/autograd/ops.h>
#include <quern/autograd/reads.h>
#include <quern/autograd/tape.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

std::atomic<int64_t> tapes_made = 0;

}  // namespace

Tape::Tape() : microbatch_(current_pass().microbatch), serial_(++tapes_made) {}

Tape::~Tape() {
  // Unlink a long chain of tapes in a loop, since destructors that nest would overflow the stack.
  sources_.append_range(take_dependencies() | std::views::as_rvalue);
  while (!sources_.empty()) {
    const auto last = std::move(sources_.back());
    sources_.pop_back();
    if (last.use_count() > 1) continue;
    sources_.append_range(std::exchange(last->sources_, {}) | std::views::as_rvalue);
    sources_.append_range(last->take_dependencies() | std::views::as_rvalue);
  }
}

std::shared_ptr<Tape> Tape::current() { return current_pass().tape ? current_pass().tape : std::make_shared<Tape>(); }

std::shared_ptr<Tape> Tape::refusing(std::string why) {
  const auto tape = std::make_shared<Tape>();
  tape->refusal_ = std::move(why);
  return tape;
}

void Tape::depend_on(const std::shared_ptr<Tape>& other) {
  if (other && other.get() != this) dependencies_.push_back(other);
}

Tensors Tape::add_op(const char* name, const Tensors& inputs, const Tensors& outputs, MultiBackward backward) {
  Op op{.name = name, .module = std::string(current_pass().frames.back().path), .backward = std::move(backward)};
  for (const Tensor& input : inputs) {
    const auto& [slot, source] = input.origin();
    op.inputs.push_back(slot);
    op.sources.push_back(source && source.get() != this ? sources_.emplace_back(source).get() : nullptr);
  }
  Tensors results;
  for (const Tensor& output : outputs) {
    const auto& slot =
        op.outputs.emplace_back(output && is_floating(output.dtype()) ? GradientSlot::of_result(output) : nullptr);
    results.push_back(slot ? output.with_origin({slot, shared_from_this()}) : detach(output));
  }
  entries_.emplace_back(std::move(op));
  return results;
}

void Tape::open(std::shared_ptr<Range> range) { entries_.emplace_back(Boundary{std::move(range), true}); }

void Tape::close(std::shared_ptr<Range> range) { entries_.emplace_back(Boundary{std::move(range), false}); }

void Tape::run(const Op& op) {
  Tensors gradients;
  for (const auto& slot : op.outputs) gradients.push_back(slot ? slot->take() : Tensor());
  if (!gradients.empty() && std::ranges::none_of(gradients, &Tensor::operator bool)) return;
  std::vector<GradientSlot*> slots;
  for (const auto& slot : op.inputs) slots.push_back(slot.get());
  blaming(op.name, op.module, [&] {
    op.backward(gradients, Slots(slots));
    for (const auto [slot, source] : std::views::zip(slots, op.sources)) {
      if (source == nullptr || (slot != nullptr && !slot->is_written())) continue;
      source->require_walkable();
      depend_on(source->shared_from_this());
    }
  });
}

void Tape::require_walkable() const {
  require(refusal_.empty(), "backward reached {}", refusal_);
  require(!spent_,
          "backward has already passed through this computation and released it; add the losses up and call backward "
          "once, or detach what is carried over");
}

void Tape::run_backward() {
  require_walkable();
  const ScopeExit spend([&] { spent_ = true; });
  const auto sources = std::exchange(sources_, {});
  Pass& pass = current_pass();
  const NoGrad no_grad;
  const Override microbatch(pass.microbatch, microbatch_);
  const Override walked(pass.tape, shared_from_this());
  auto entries = std::exchange(entries_, {});
  std::vector<std::shared_ptr<Range>> entered;
  const ScopeExit leave([&] { unwind(entered, [](const auto& range) { range->leave(/*failed=*/true); }); });

  for (; !entries.empty(); entries.pop_back()) {
    if (const Op* op = std::get_if<Op>(&entries.back())) {
      run(*op);
    } else if (const auto& [range, opens] = std::get<Boundary>(entries.back()); opens) {
      entered.pop_back();
      range->leave(/*failed=*/false);
    } else {
      entered.emplace_back(range)->enter();
    }
  }
}

void backward(const Tensor& loss) {
  require(loss && loss.numel() == 1, "backward: the loss must be one value, not {}", loss);
  backward({loss}, {Tensor::full(loss.shape(), 1, loss.dtype(), loss.device())});
}

void backward(const Tensors& outputs, const Tensors& gradients) {
  require(outputs.size() == gradients.size(), "backward: {} gradients for {} outputs", gradients.size(),
          outputs.size());
  require(!current_pass().tape, "backward cannot start inside a module call or another backward");
  require(std::ranges::any_of(outputs, wants_gradient),
          "backward: the loss depends on no variable or trainable parameter, or was computed under NoGrad");

  std::map<int64_t, std::shared_ptr<Tape>> waiting;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto& [slot, tape] = outputs[i].origin();
    if (slot) blaming("the loss", "", [&] { outputs[i].origin().slot->add(gradients[i]); });
    if (tape) waiting.emplace(tape->serial(), tape);
  }
  while (!waiting.empty()) {
    const auto newest = std::move(waiting.extract(std::prev(waiting.end())).mapped());
    newest->run_backward();
    for (const auto& earlier : newest->take_dependencies()) waiting.emplace(earlier->serial(), earlier);
  }
}

Tensor with_backward(const Tensor& x) {
  if (wants_gradient(x)) return x;
  return Tape::current()->add_op("with_backward", {x}, {x}, [](const Tensors& /*dy*/, Slots /*dx*/) {}).front();
}

void add_auxiliary_loss(const Tensor& loss) {
  require(loss && loss.numel() == 1, "add_auxiliary_loss: the loss must be one value, not {}", loss);
  Pass& pass = current_pass();
  const double share = pass.microbatch.share;
  if (!pass.recomputing) {
    const Tensor part = raw::cast(raw::reshape(loss, {}), DType::f32) * share;
    pass.auxiliary_loss = pass.auxiliary_loss ? pass.auxiliary_loss + part : part;
  }
  if (pass.reads != nullptr) pass.reads->see_auxiliary_loss(loss);
  if (pass.records && pass.tape) pass.tape->depend_on(loss.origin().tape);
  if (!will_record({loss})) return;
  require(pass.tape != nullptr, "add_auxiliary_loss works only inside a module call; elsewhere, add it to the loss");
  auto seed = [share, shape = loss.shape(), device = loss.device()](const Tensors& /*dy*/, Slots dx) {
    dx[0]->add(Tensor::full(shape, share, DType::f32, device));
  };
  pass.tape->add_op("auxiliary loss", {loss}, {}, seed);
}

}  // namespace quern
