#include <random>

#include <quern/trainers/sample.h>

namespace quern::trainers {

std::string write_sample(const Trainer& trainer) {
  const Config& config = trainer.config();
  const Device device = trainer.world().device();
  nn::Decoder whole(config.model.decoder);
  if (trainer.world().rank() == 0) nn::initialize(whole, {device, trainer.layout().dtype()});
  const nn::Parameters copies = whole.parameters();
  for (size_t i = 0; const nn::Parameter& parameter : trainer.model().parameters()) {
    const Tensor values = parameter.full();
    if (trainer.world().rank() == 0) copies[i++].assign(values);
  }
  if (trainer.world().rank() > 0) return "";

  constexpr double temperature = 0.7;
  const Evaluation evaluation;
  HostBatch start;
  trainer.dataset().train.read(0, 1, start);
  std::vector<int32_t>& window = start.inputs;
  std::mt19937_64 random(config.run.seed);
  std::string text;
  while (std::ssize(text) < config.run.sample_tokens) {
    const Tensor logits = whole({Tensor::from_ints(window, {1, std::ssize(window)}, device)});
    const Tensor last = slice(slice(logits, 1, logits.size(1) - 1, logits.size(1)), 2, 0, 128);
    const std::vector<float> chances = softmax(cast(last, DType::f32) / temperature).values();
    window.erase(window.begin());
    window.push_back(std::discrete_distribution<int32_t>(chances.begin(), chances.end())(random));
    text += window.back() >= ' ' || window.back() == '\n' ? static_cast<char>(window.back()) : ' ';
  }
  return text;
}

}  // namespace quern::trainers
