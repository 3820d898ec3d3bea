// Running out of memory ends with an Error that says where it went and which keys to change.
#pragma once

#include <functional>
#include <memory>

#include <quern/trainers/trainer.h>

namespace quern::trainers {

std::unique_ptr<Trainer> make_trainer(Setup setup, const dist::World& world);

void explaining_memory(const Trainer& trainer, const std::function<void()>& work);

}  // namespace quern::trainers
