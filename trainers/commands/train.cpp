#include <quern/nn/hf/weights.h>
#include <quern/trainers/commands/commands.h>
#include <quern/trainers/loop.h>
#include <quern/trainers/metrics/summary.h>
#include <quern/trainers/run_folder.h>
#include <quern/trainers/sample.h>

namespace quern::trainers {

void train(const std::vector<std::string>& words, const dist::World& world) {
  Setup setup = check_setup(words, world);
  prepare_run_folder(setup.config, world);
  const dist::World on_device = Trainer::join(setup.config);
  Trainer trainer(std::move(setup), on_device);
  const Config& config = trainer.config();
  const bool speaks = world.rank() == 0;
  if (speaks) fmt::print("{}\n", summarize(trainer));
  std::fflush(stdout);

  run_loop(trainer);

  if (config.checkpoint.export_hf) {
    const auto folder = config.run.dir / "hf";
    const DType dtype = config.checkpoint.export_dtype.value_or(trainer.layout().dtype());
    nn::hf::export_model(trainer.model(), folder, {.dtype = dtype, .writes = speaks});
    if (speaks) fmt::print("exported to {}\n", folder.string());
  }
  if (config.run.sample_tokens > 0) {
    const std::string text = write_sample(trainer);
    if (speaks) fmt::print("\nA sample:\n\n{}\n", text);
  }
}

}  // namespace quern::trainers
