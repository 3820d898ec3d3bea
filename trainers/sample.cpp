#include <quern/nn/generate.h>
#include <quern/nn/lora.h>
#include <quern/trainers/sample.h>

namespace quern::trainers {

std::string write_sample(const Trainer& trainer) {
  const Config& config = trainer.config();
  const Device device = trainer.world().device();
  nn::Decoder whole(config.model.decoder);
  if (config.model.lora) nn::apply_lora(whole, *config.model.lora);
  if (trainer.world().rank() == 0) nn::initialize(whole, {device, trainer.layout().dtype()});
  const nn::Parameters copies = whole.parameters();
  const nn::Parameters trained = trainer.model().parameters();  // FP8's scales come last
  for (size_t i = 0; i < copies.size(); ++i) {
    const Tensor values = trained[i].full();
    if (trainer.world().rank() == 0) copies[i].assign(values);
  }
  if (trainer.world().rank() > 0) return "";

  HostBatch start;
  trainer.dataset().train.read(0, 1, start);
  constexpr int64_t ascii = 128;
  const nn::GenerateOptions options{.max_tokens = config.run.sample_tokens,
                                    .temperature = 0.7,
                                    .seed = static_cast<uint64_t>(config.run.seed),
                                    .vocab_size = ascii,
                                    .window = config.data.seq_len};
  std::string text;
  for (const int32_t id : nn::generate(whole, start.inputs, options))
    text += id >= ' ' || id == '\n' ? static_cast<char>(id) : ' ';
  return text;
}

}  // namespace quern::trainers
