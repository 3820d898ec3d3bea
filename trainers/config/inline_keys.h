// How a run's own keys under `model` are laid over a config.json.
#pragma once

#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include <quern/trainers/config/value.h>

namespace quern::trainers {

/// "rope_scaling" for model.rope_scaling, and for model.rope_scaling.factor.
std::string top_key(const Value& value);

/// Those of RoPE win however the file spells it, and leave its theta unless they give one.
void set_inline_keys(const std::vector<Value>& values, nlohmann::json& object);

}  // namespace quern::trainers
