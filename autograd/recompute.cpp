#include <quern/autograd/first_result.h>
#include <quern/autograd/reads.h>
#include <quern/autograd/recompute.h>
#include <quern/autograd/tape.h>

namespace quern {
namespace {

/// Runs the region on a tape of its own, whose ops add straight to the original inputs' slots. So contributions
/// arrive in the order that they would have without recomputation.
struct Region {
  std::function<Tensors(const Tensors&)> function;
  Pass pass;
  std::vector<std::pair<Saved, Origin>> inputs;
  std::shared_ptr<Tensors> output_gradients;
  Reads reads;
  std::vector<FirstResult> results;

  void operator()(const Tensors& /*dy*/, Slots /*dx*/) {
    const auto tape = pass.tape = std::make_shared<Tape>();
    pass.reads = &reads;
    {
      const Tensors gradients = std::move(*output_gradients);
      Tensors arguments;
      for (const auto& [value, origin] : inputs) arguments.push_back((*value).with_origin(origin));
      const PassScope scope(pass);
      const Tensors outputs = function(arguments);
      reads.end_second_run();
      require(outputs.size() == gradients.size(), "there were {} outputs the first time, and {} the second",
              gradients.size(), outputs.size());
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (!gradients[i]) continue;
        results[i].require_same(outputs[i]);
        if (wants_gradient(outputs[i])) outputs[i].origin().slot->add(gradients[i]);
        tape->depend_on(outputs[i].origin().tape);
      }
    }
    inputs.clear();
    tape->run_backward();
    for (const auto& captured : tape->take_dependencies()) current_pass().tape->depend_on(captured);
  }
};

}  // namespace

Tensors recompute(std::function<Tensors(const Tensors&)> function, const Tensors& inputs) {
  require(function != nullptr, "recompute: the function is empty");
  const Pass& pass = current_pass();
  if (!pass.records) return function(inputs);

  Region region{.pass = {.training = pass.training,
                         .recomputing = true,
                         .economy = pass.economy,
                         .microbatch = pass.microbatch,
                         .step = pass.step,
                         .frames = {pass.frames.back()}},
                .reads = Reads(pass.reads)};
  Tensors differentiable;
  for (const Tensor& x : inputs) {
    // Any other input that has a tape refuses a backward, and only the second run shows whether one reaches it.
    if (wants_gradient(x)) differentiable.push_back(x);
    region.inputs.emplace_back(Saved(x), wants_gradient(x) ? Origin{.slot = x.origin().slot} : x.origin());
  }
  Tensors outputs;
  {
    const NoGrad no_grad;
    const Override first_run(current_pass().will_recompute, true);
    const Override watch(current_pass().reads, &region.reads);
    outputs = function(inputs);
  }
  region.reads.end_first_run();
  for (const Tensor& output : outputs) region.results.emplace_back(output);
  region.function = std::move(function);
  const auto gradients = region.output_gradients = std::make_shared<Tensors>(outputs.size());
  // The function may use parameters or add an auxiliary loss, so it runs again whatever its inputs want and its outputs
  // get. Hence two ops: the first has no outputs, and so always runs.
  const auto tape = Tape::current();
  tape->add_op("recompute", differentiable, {}, std::move(region));
  return tape->add_op("recompute", {}, outputs, [gradients](const Tensors& dy, Slots /*dx*/) { *gradients = dy; });
}

}  // namespace quern
