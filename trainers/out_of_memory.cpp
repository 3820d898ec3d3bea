#include <set>

#include <quern/core/out_of_memory.h>
#include <quern/core/portable.h>
#include <quern/core/storage.h>
#include <quern/trainers/assembly.h>
#include <quern/trainers/out_of_memory.h>

namespace quern::trainers {
namespace {

struct Bytes {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;
};

std::string gib(int64_t bytes) { return fmt::format("{:.2f} GiB", static_cast<double>(bytes) / (1 << 30)); }

std::string describe(const Bytes& bytes) {
  return fmt::format("weights {}, gradients {}, optimizer state {}", gib(bytes.weights), gib(bytes.gradients),
                     gib(bytes.optimizer));
}

Bytes whole_model(const Setup& setup, Device device) {
  const OptimizerConfig& optimizer = setup.config.optimizer;
  const int64_t moments = optimizer.type == OptimizerType::adamw ? 2 : optimizer.momentum > 0 ? 1 : 0;
  Bytes bytes;
  for (const nn::Parameter& parameter : setup.model->parameters()) {
    bytes.weights += parameter.shape().numel() * (precision_on(device, setup.config) == DType::f32 ? 4 : 6);
    bytes.gradients += parameter.trainable() ? 4 * parameter.shape().numel() : 0;
  }
  bytes.optimizer = moments * bytes.gradients / (optimizer.compact ? 2 : 1);
  return bytes;
}

/// By whole buffers, since a shard may be a view of one that is kept unsharded.
Bytes held_by(const Trainer& trainer) {
  std::set<int64_t> seen;
  const auto once = [&](const Tensor& x) {
    return x && seen.insert(x.storage()->block()->serial).second ? x.storage()->block()->bytes : 0;
  };
  Bytes bytes;
  for (const nn::Parameter& parameter : trainer.model().parameters()) {
    bytes.weights += once(parameter.shard().master) + once(parameter.shard().compute);
    bytes.gradients += once(parameter.shard().gradient);
  }
  for (size_t i = 0; i < trainer.optimizer().parameters().size(); ++i) {
    for (const Tensor& moment : trainer.optimizer().moments(i)) bytes.optimizer += once(moment);
  }
  return bytes;
}

std::string how_to_spread(const ParallelismConfig& parallelism) {
  if (parallelism.sharding != dist::Strategy::optim_grads_params) return "set parallelism.sharding: optim_grads_params";
  return parallelism.dp_replicate > 1 ? "lower parallelism.dp_replicate" : "run on more ranks";
}

std::string how_to_hold_less(const Config& config) {
  const bool can_compact = config.optimizer.type == OptimizerType::adamw && !config.optimizer.compact;
  return how_to_spread(config.parallelism) + (can_compact ? ", or set optimizer.compact: true" : "");
}

std::string how_to_shrink(const Trainer& trainer) {
  const int64_t microbatch = ceil_div(trainer.samples(), trainer.microbatches());
  const Recompute recompute = trainer.config().training.recompute;
  std::string smaller =
      microbatch == 1 ? "lower data.seq_len" : fmt::format("set training.micro_batch_size below {}", microbatch);
  if (recompute == Recompute::full) return smaller;
  return fmt::format("{}, or set training.recompute: {}", smaller,
                     recompute == Recompute::none ? "selective or full" : "full");
}

/// `explain` gets the bytes that were in tensors.
void on_out_of_memory(Device device, const std::function<void()>& work,
                      const std::function<std::string(int64_t)>& explain) {
  try {
    work();
  } catch (const OutOfMemory& error) {
    fail("{}\n{}", error.what(), explain(error.used()));
  } catch (const std::bad_alloc&) {
    fail("out of memory on the host\n{}", explain(memory_stats(device).peak));
  }
}

}  // namespace

std::unique_ptr<Trainer> make_trainer(Setup setup, const dist::World& world) {
  const std::string explanation = fmt::format(
      "  before any activation, the whole model takes: {}\n  to hold less of it on a rank, {}; to train less of it, "
      "set model.freeze",
      describe(whole_model(setup, world.device())), how_to_hold_less(setup.config));
  std::unique_ptr<Trainer> trainer;
  on_out_of_memory(
      world.device(), [&] { trainer = std::make_unique<Trainer>(std::move(setup), world); },
      [&](int64_t /*used*/) { return std::string(explanation); });
  return trainer;
}

void explaining_memory(const Trainer& trainer, const std::function<void()>& work) {
  on_out_of_memory(trainer.world().device(), work, [&](int64_t used) {
    const Bytes held = held_by(trainer);
    return fmt::format(
        "  it went to: {}, activations and the rest {}\n  for fewer activations, {}; for less of the others, {}",
        describe(held), gib(used - held.weights - held.gradients - held.optimizer), how_to_shrink(trainer),
        how_to_hold_less(trainer.config()));
  });
}

}  // namespace quern::trainers
