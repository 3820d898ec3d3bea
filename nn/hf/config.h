// Hugging Face's config.json.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <quern/core/error.h>
#include <quern/nn/models/decoder_config.h>

namespace quern::nn::hf {

/// A bad value in a model config. The message gives the key and the value. The caller knows where the top-level
/// `key` came from, and adds the file and line.
class ConfigError : public InputError {
 public:
  ConfigError(std::string key, const std::string& message) : InputError(message), key_(std::move(key)) {}
  const std::string& key() const { return key_; }

 private:
  std::string key_;
};

/// Absent keys take transformers' defaults, except that the key/value heads default to the head count.
/// Unknown keys are kept for the export; a known one that asks for maths that Quern lacks is refused.
DecoderConfig parse_config(std::string_view text);

/// Every top-level key that means something in a config of this `model_type`. A ConfigError if that is unknown.
std::vector<std::string> config_keys(std::string_view model_type);
/// Those that mean something within `rope_scaling` or `rope_parameters`.
std::vector<std::string_view> rope_keys();

}  // namespace quern::nn::hf
