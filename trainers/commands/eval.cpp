#include <quern/trainers/commands/commands.h>
#include <quern/trainers/failure.h>
#include <quern/trainers/trainer.h>

namespace quern::trainers {

void evaluate(const std::vector<std::string>& words, const dist::World& world) {
  Setup setup = check_setup(words, world);
  together(world, [&] {
    if (!setup.dataset.validation)
      reject("there is nothing to evaluate on; give data.validation or data.validation_fraction");
  });
  const dist::World on_device = Trainer::join(setup.config);
  Trainer trainer(std::move(setup), on_device);
  const double loss = trainer.validation_loss().value_or(0);
  if (world.rank() == 0) fmt::print("validation loss {:.6f}\n", loss);
}

}  // namespace quern::trainers
