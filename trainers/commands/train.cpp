#include <csignal>

#include <quern/dist/watchdog.h>
#include <quern/trainers/checkpoints/experiment.h>
#include <quern/trainers/checkpoints/export_folder.h>
#include <quern/trainers/commands/commands.h>
#include <quern/trainers/interruptions.h>
#include <quern/trainers/loop.h>
#include <quern/trainers/metrics/summary.h>
#include <quern/trainers/out_of_memory.h>
#include <quern/trainers/run_folder.h>
#include <quern/trainers/sample.h>

namespace quern::trainers {
namespace {

void check_exports(const Config& config) {
  const std::filesystem::path base = config.model.from_pretrained.value_or("");
  if (config.checkpoint.export_hf) check_export_folder(config.run.dir / "hf", base);
  if (config.checkpoint.export_adapter) check_export_folder(config.run.dir / "adapter", base);
}

void hand_over(const Trainer& trainer, const Saves& saves) {
  const Config& config = trainer.config();
  const bool speaks = trainer.world().rank() == 0;
  if (config.checkpoint.export_hf) {
    const auto folder = config.run.dir / "hf";
    const DType dtype = config.checkpoint.export_dtype.value_or(trainer.layout().dtype());
    export_folder(*trainer.decoder(), saves.companions(), folder, dtype, speaks);
    if (speaks) fmt::print("exported to {}\n", folder.string());
  }
  if (config.checkpoint.export_adapter) {
    const auto folder = config.run.dir / "adapter";
    export_adapter_folder(*trainer.decoder(), saves.companions(), folder, saves.base_model(), speaks);
    if (speaks) fmt::print("exported the adapter to {}\n", folder.string());
  }
  if (config.run.sample_tokens > 0) {
    const std::string text = write_sample(trainer);
    if (speaks) fmt::print("\nA sample:\n\n{}\n", text);
  }
}

}  // namespace

void train(const std::vector<std::string>& words, const Callbacks& callbacks, const dist::World& world) {
  catch_signal(SIGUSR1);
  std::signal(SIGXFSZ, SIG_IGN);  // a file past its size limit is then an error like a full disk
  Setup setup = check_setup(words, world);
  // Until here there was nothing to save, and tokenizing can take long.
  catch_signal(SIGTERM);
  catch_signal(SIGINT);

  const RunFolder folder(setup.config, world);
  const dist::World on_device = Trainer::join(setup.config);
  dist::Texts experiment;
  together(world, [&] {
    check_exports(setup.config);
    experiment = describe_experiment(setup, on_device.device());
  });
  setup.has_checkpoint = check_resume(setup.config, experiment, world);

  const dist::Watchdog watchdog(world, {setup.config.debug.timeout, [] { return has_caught(SIGTERM); }});
  const std::unique_ptr<Trainer> trainer = make_trainer(std::move(setup), on_device);
  explaining_memory(*trainer, [&] {
    Saves saves(*trainer, experiment);
    const Standing standing = saves.resume();
    if (world.rank() == 0) {
      write_resolved_config(trainer->config());
      fmt::print("{}\n", summarize(*trainer));
      std::fflush(stdout);
    }
    if (run_loop(*trainer, saves, standing, callbacks)) hand_over(*trainer, saves);
  });
}

}  // namespace quern::trainers
