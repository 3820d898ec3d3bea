#include <algorithm>
#include <atomic>
#include <map>
#include <ranges>

#include <quern/autograd/blame.h>
#include <quern/autograd/ops.h>
#include <quern/autograd/tape.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

std::atomic<int64_t> tapes_made = 0;
std::atomic<int64_t> backwards_started = 0;

void leave_all(std::vector<std::shared_ptr<Tape::Range>>& ranges) {
  if (ranges.empty()) return;
  const auto innermost = std::move(ranges.back());
  ranges.pop_back();
  const ScopeExit rest([&] { leave_all(ranges); });
  innermost->leave(/*failed=*/true);
}

}  // namespace

Tape::Tape() : microbatch_(current_pass().microbatch), serial_(++tapes_made) {}

Tape::~Tape() {
  // Unlink a long chain of tapes in a loop, since destructors that nest would overflow the stack.
  while (!dependencies_.empty()) {
    const auto last = std::move(dependencies_.back());
    dependencies_.pop_back();
    if (last.use_count() == 1) dependencies_.append_range(last->take_dependencies() | std::views::as_rvalue);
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
    op.inputs.push_back(input.origin().slot);
    depend_on(input.origin().tape);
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

void Tape::Op::run() const {
  Tensors gradients;
  for (const auto& slot : outputs) gradients.push_back(slot ? slot->take() : Tensor());
  if (!outputs.empty() && std::ranges::none_of(gradients, [](const Tensor& g) { return static_cast<bool>(g); })) return;
  std::vector<GradientSlot*> slots;
  for (const auto& slot : inputs) slots.push_back(slot.get());
  blaming(name, module, [&] { backward(gradients, Slots(slots)); });
}

void Tape::run_backward() {
  require(refusal_.empty(), "backward reached {}", refusal_);
  require(!std::exchange(is_spent_, true),
          "backward has already passed through this computation and released it; add the losses up and call backward "
          "once, or detach what is carried over");
  Pass& pass = current_pass();
  const NoGrad no_grad;
  const Override microbatch(pass.microbatch, microbatch_);
  const Override walked(pass.tape, shared_from_this());
  auto entries = std::exchange(entries_, {});
  std::vector<std::shared_ptr<Range>> entered;
  const ScopeExit unwind([&] { leave_all(entered); });

  for (; !entries.empty(); entries.pop_back()) {
    if (const Op* op = std::get_if<Op>(&entries.back())) {
      op->run();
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
  ++backwards_started;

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

int64_t backward_count() { return backwards_started; }

void add_auxiliary_loss(const Tensor& loss) {
  require(loss && loss.numel() == 1, "add_auxiliary_loss: the loss must be one value, not {}", loss);
  Pass& pass = current_pass();
  const double share = pass.microbatch.share;
  if (!pass.recomputing) {
    const Tensor part = raw::cast(raw::reshape(loss, {}), DType::f32) * share;
    pass.auxiliary_loss = pass.auxiliary_loss ? pass.auxiliary_loss + part : part;
  }
  if (pass.records && pass.tape) pass.tape->depend_on(loss.origin().tape);
  if (!will_record({loss})) return;
  require(pass.tape != nullptr, "add_auxiliary_loss works only inside a module call; elsewhere, add it to the loss");
  auto seed = [share, shape = loss.shape(), device = loss.device()](const Tensors& /*dy*/, Slots dx) {
    dx[0]->add(Tensor::full(shape, share, DType::f32, device));
  };
  pass.tape->add_op("auxiliary loss", {loss}, {}, seed);
}

}  // namespace quern
