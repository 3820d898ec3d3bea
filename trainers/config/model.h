#pragma once

#include <string>
#include <vector>

#include <quern/trainers/config/config.h>
#include <quern/trainers/config/value.h>

namespace quern::trainers {

/// Lays Hugging Face's keys over the config.json, if there is one, and fills in the model's `decoder` and
/// `inline_keys`. `sources` names the config's files, for an error about a key that none of them has.
void resolve_model(const std::vector<Value>& values, const std::string& sources, Config& config);

}  // namespace quern::trainers
