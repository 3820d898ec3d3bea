// Each kind of RoPE scaling slows some of the plain frequencies by a factor.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include <quern/nn/hf/families.h>

namespace quern::nn::hf {
namespace {

using nlohmann::json;

constexpr double turn = 2 * std::numbers::pi;
constexpr const char* original_length = "original_max_position_embeddings";

struct Rotation {
  double theta = 0;
  int64_t max_positions = 0;
  std::vector<double> frequencies;
  double amplitude = 1;
};

/// A `share` of 0 keeps the frequency, and one of 1 divides it by `factor`.
double slowed(double frequency, double factor, double share) {
  return std::lerp(frequency, frequency / factor, std::clamp(share, 0.0, 1.0));
}

double read_original_length(ConfigReader& rope, const Rotation& rotation) {
  return static_cast<double>(rope.integer(original_length, rotation.max_positions, 1, INT32_MAX));
}

void scale_linear(ConfigReader& rope, Rotation& rotation) {
  const double factor = rope.positive("factor", {});
  for (double& frequency : rotation.frequencies) frequency /= factor;
}

void scale_llama3(ConfigReader& rope, Rotation& rotation) {
  const double factor = rope.positive("factor", {});
  const double low = rope.positive("low_freq_factor", {});
  const double high = rope.positive("high_freq_factor", {});
  if (high <= low) rope.refuse("high_freq_factor", fmt::format("it must be above low_freq_factor, which is {}", low));
  const double length = read_original_length(rope, rotation);
  for (double& frequency : rotation.frequencies) {
    frequency = slowed(frequency, factor, (high - length * frequency / turn) / (high - low));
  }
}

double yarn_gain(double factor, double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; }

double read_weight(ConfigReader& rope, const char* key) { return rope.has(key) ? rope.number(key, {}, 0, 1e6) : 0; }

double yarn_amplitude(ConfigReader& rope, double factor) {
  const double above = read_weight(rope, "mscale");
  const double below = read_weight(rope, "mscale_all_dim");
  if (rope.has("attention_factor")) return rope.positive("attention_factor", {});
  return above > 0 && below > 0 ? yarn_gain(factor, above) / yarn_gain(factor, below) : yarn_gain(factor, 1);
}

void scale_yarn(ConfigReader& rope, Rotation& rotation) {
  const double length = read_original_length(rope, rotation);
  const double factor = rope.positive("factor", static_cast<double>(rotation.max_positions) / length);
  const auto pairs = static_cast<double>(rotation.frequencies.size());
  // The pair that makes this many turns over the original length.
  const auto pair_making = [&](double turns) {
    return pairs * std::log(length / (turns * turn)) / std::log(rotation.theta);
  };
  double first = pair_making(rope.positive("beta_fast", 32));
  double last = pair_making(rope.positive("beta_slow", 1));
  if (first > last) rope.refuse("beta_fast", "it must be at least beta_slow");
  if (rope.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double span = first == last ? 0.001 : last - first;
  for (size_t pair = 0; pair < rotation.frequencies.size(); ++pair) {
    double& frequency = rotation.frequencies[pair];
    frequency = slowed(frequency, factor, (static_cast<double>(pair) - first) / span);
  }
  rotation.amplitude = yarn_amplitude(rope, factor);
}

struct Scaling {
  std::string_view type;
  void (*apply)(ConfigReader&, Rotation&);
};

constexpr std::array scalings{
    Scaling{"default", [](ConfigReader&, Rotation&) {}},
    Scaling{"linear", scale_linear},
    Scaling{"llama3", scale_llama3},
    Scaling{"yarn", scale_yarn},
};

/// One object from both spellings, so that `rope_scaling` can be added to a config that has `rope_parameters`.
ConfigReader take_rope_keys(ConfigReader& config) {
  json keys = json::object();
  std::string parent = "rope_parameters";
  for (const char* name : {"rope_parameters", "rope_scaling"}) {
    if (config.has(name)) {
      if (!config.peek(name).is_object())
        config.refuse(name, "it must be a mapping, such as {rope_type: linear, factor: 2}");
      ConfigReader part(config.peek(name), name);
      part.rename("type", "rope_type");
      keys.update(part.object());
      parent = name;
    }
    config.drop(name);
  }
  if (config.has(original_length)) keys[original_length] = config.integer(original_length, {}, 1, INT32_MAX);
  return ConfigReader(keys, parent);
}

double read_theta(ConfigReader& config, ConfigReader& rope, double fallback) {
  const bool nested = rope.has("rope_theta");
  ConfigReader& holder = nested ? rope : config;
  const double theta = holder.positive("rope_theta", fallback);
  if (theta <= 1) holder.refuse("rope_theta", "it must be above 1");
  if (config.positive("rope_theta", theta) != theta) {
    config.refuse("rope_theta", fmt::format("rope_parameters gives {}; set it there alone", theta));
  }
  rope.drop("rope_theta");
  return theta;
}

}  // namespace

RopeConfig read_rope(ConfigReader& config, int64_t head_dim, int64_t max_positions, double default_theta) {
  ConfigReader rope = take_rope_keys(config);
  for (ConfigReader* holder : {&config, &rope}) holder->lacks("partial_rotary_factor", 1, "RoPE over part of a head");
  for (const char* key : {"full_attention", "sliding_attention"}) rope.lacks(key, nullptr, "RoPE by layer type");

  Rotation rotation{.theta = read_theta(config, rope, default_theta), .max_positions = max_positions};
  for (int64_t i = 0; i < head_dim; i += 2) {
    rotation.frequencies.push_back(std::pow(rotation.theta, -static_cast<double>(i) / static_cast<double>(head_dim)));
  }

  if (rope.has("factor") && rope.peek("factor") != 1 && (!rope.has("rope_type") || rope.peek("rope_type") == "default"))
    rope.refuse("rope_type", "a factor needs linear, llama3 or yarn");
  const std::string type = rope.text("rope_type", "default");
  const auto* scaling = std::ranges::find(scalings, type, &Scaling::type);
  if (scaling == scalings.end()) rope.refuse("rope_type", "Quern has default, linear, llama3 and yarn");
  scaling->apply(rope, rotation);
  if (type != "default") config.set("rope_scaling", rope.object());

  return {.frequencies = {rotation.frequencies.begin(), rotation.frequencies.end()},
          .amplitude = static_cast<float>(rotation.amplitude)};
}

std::vector<std::string_view> rope_keys() {
  return {"rope_type",        "type",          "rope_theta",      "partial_rotary_factor",
          "factor",           original_length, "low_freq_factor", "high_freq_factor",
          "attention_factor", "beta_fast",     "beta_slow",       "mscale",
          "mscale_all_dim",   "truncate"};
}

double latent_score_gain(ConfigReader& config) {
  if (!config.has("rope_scaling")) return 1;
  ConfigReader rope(config.peek("rope_scaling"), "rope_scaling");
  return std::pow(yarn_gain(rope.positive("factor", {}), read_weight(rope, "mscale_all_dim")), 2);
}

}  // namespace quern::nn::hf
