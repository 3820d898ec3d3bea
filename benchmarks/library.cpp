// Times a workload as a program on the library would run it: over dist::Step, in a loop of its own, and evaluating.
#include <chrono>

#include <quern/autograd/ops.h>
#include <quern/autograd/random.h>
#include <quern/autograd/tape.h>
#include <quern/trainers/assembly.h>
#include <quern/trainers/failure.h>
#include <quern/trainers/trainer.h>

namespace quern {
namespace {

/// With as many steps as run.py takes.
void report(const char* label, const nn::Batch& batch, const std::function<void()>& step) {
  const auto seconds_of = [&](int64_t count) {
    const auto start = std::chrono::steady_clock::now();
    for (int64_t i = 0; i < count; ++i) step();
    synchronize();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / static_cast<double>(count);
  };
  seconds_of(2);
  const double seconds = seconds_of(std::max<int64_t>(4, std::lround(2 / seconds_of(1))));
  fmt::print("{:20} {:11.0f} tok/s\n", label, static_cast<double>(batch.inputs.numel()) / seconds);
}

void run(const std::vector<std::string>& words, const dist::World& host) {
  require(host.size() == 1, "this benchmark is for one rank");
  const trainers::Setup setup = trainers::check_setup(words, host);
  const trainers::Config& config = setup.config;
  const dist::World world = trainers::Trainer::join(config);
  nn::Chain& model = *setup.model;
  const auto layout = dist::fully_shard(model, world, trainers::shard_options(config, world.device()));
  const auto optimizer = trainers::make_optimizer(config, model, setup.dataset.steps);
  const int64_t samples = config.training.global_batch_size;
  const int64_t count = trainers::count_microbatches(config, samples);
  const auto tokens = [&] {
    const auto last = static_cast<double>(config.model.decoder.vocab_size - 1);
    return cast(rand({samples, config.data.seq_len}, world.device()) * last, DType::i32);
  };
  const nn::Batch batch{tokens(), tokens()};

  {
    dist::Step step(model, *optimizer, {.microbatches = count});
    report("dist::Step", batch, [&] { step(batch); });
    report("evaluation", batch, [&] { step.evaluate(batch); });
  }
  report("a loop by hand", batch, [&] {
    optimizer->zero_grad();
    for (int64_t i = 0; i < count; ++i) {
      const MicrobatchScope scope(i, count);
      const auto part = [&](const Tensor& x) { return slice(x, 0, i * samples / count, (i + 1) * samples / count); };
      backward(model(batch.map(part)) / static_cast<double>(batch.targets.numel()));
    }
    optimizer->step();
    if (nn::Fp8* fp8 = nn::Fp8::of(model)) fp8->finish_step(optimizer->applied());
  });
}

}  // namespace
}  // namespace quern

int main(int argc, char** argv) {
  return quern::trainers::exit_status_of(
      [&](const quern::dist::World& host) { quern::run({argv + 1, argv + argc}, host); });
}
