#include <quern/nn/hf/weights.h>
#include <quern/trainers/assembly.h>
#include <quern/trainers/blaming.h>
#include <quern/trainers/trainer.h>

namespace quern::trainers {
namespace {

/// Also keeps `export_dtype: auto` from rounding weights that came with more precision.
nn::hf::Notes check_pretrained(Setup& setup) {
  Config& config = setup.config;
  const auto& folder = config.model.from_pretrained;
  if (!folder) return {};
  return blaming(config.cite("model.from_pretrained"), [&] {
    if (!config.checkpoint.export_dtype && nn::hf::lossless_dtype(*folder) == DType::f32)
      config.checkpoint.export_dtype = DType::f32;
    return nn::hf::check_weights(*setup.decoder(), *folder);
  });
}

std::shared_ptr<dist::ShardedModel> shard(const Setup& setup, const dist::World& world) {
  const Config& config = setup.config;
  together(world, [&] {
    if (config.training.precision != DType::e4m3 || has_fp8(world.device())) return;
    reject("{} is fp8, which needs compute capability 8.9, and {} is older; set it to bf16",
           config.cite("training.precision"), device_name(world.device()));
  });
  auto layout = dist::fully_shard(*setup.model, world, shard_options(config, world.device()));
  if (const auto& folder = config.model.from_pretrained; folder && !setup.has_checkpoint)
    nn::hf::load_weights(*setup.decoder(), *folder);
  if (world.device() == Device::cuda) nn::annotate_with_nvtx(*setup.model);
  return layout;
}

}  // namespace

Setup check_setup(const std::vector<std::string>& words, const dist::World& world) {
  std::optional<Setup> setup;
  nn::hf::Notes notes;
  together(world, [&] {
    const Config config = load_words(words);
    check_combinations(config, {.world_size = world.size()});
    if (config.run.device == Device::cuda && gpu_count() == 0) {
      reject("{} is cuda, but no GPU can be used here; set it to auto or cpu", config.cite("run.device"));
    }
    Dataset dataset = open_dataset(config);
    check_combinations(config, {.steps = dataset.steps});
    notes = check_pretrained(setup.emplace(Setup{config, std::move(dataset), build_model(config)}));
  });
  if (world.rank() == 0) {
    for (const std::string& note : notes) fmt::print(stderr, "note: {}\n", note);
  }
  return std::move(setup).value();
}

dist::World Trainer::join(const Config& config) {
  settings().deterministic = config.run.deterministic;
  settings().stress = config.debug.stress;
  if (config.run.device) return dist::init(*config.run.device);
  return dist::init(gpu_count() > 0 ? Device::cuda : Device::cpu);
}

Trainer::Trainer(Setup setup, const dist::World& world)
    : setup_(std::move(setup)),
      layout_(shard(setup_, world)),
      optimizer_(make_optimizer(config(), model(), dataset().steps)),
      step_(model(), *optimizer_,
            {.microbatches = microbatches(),
             .overlap = config().parallelism.overlap,
             .graph = config().training.cuda_graph,
             .seed = static_cast<uint64_t>(config().run.seed)}) {}

int64_t Trainer::samples() const {
  return config().training.global_batch_size / layout_->mesh().size(dist::Mesh::data_axes());
}

int64_t Trainer::microbatches() const { return count_microbatches(config(), samples()); }

nn::Batch Trainer::batch_of(std::optional<Prefetcher>& prefetcher, const Samples& source, int64_t index) {
  if (!prefetcher) {
    const dist::Mesh& mesh = layout_->mesh();
    prefetcher.emplace(source, config().training.global_batch_size, mesh.index(dist::Mesh::data_axes()),
                       mesh.size(dist::Mesh::data_axes()));
  }
  const HostBatch host = prefetcher->batch(index);
  const StreamScope scope(Stream::named("upload", world().device()));  // beside the step before
  const auto on_device = [&](const std::vector<int32_t>& values) {
    return values.empty() ? Tensor() : Tensor::from_ints(values, {samples(), config().data.seq_len}, world().device());
  };
  return {on_device(host.inputs), on_device(host.targets), on_device(host.positions)};
}

dist::StepResult Trainer::step(int64_t number) {
  require(number > 0, "Trainer: steps count from 1, so there is no step {}", number);
  return step_(batch_of(train_batches_, dataset().train, number - 1));
}

std::optional<double> Trainer::validation_loss(const std::function<bool()>& gives_up) {
  const std::optional<Samples>& source = dataset().validation;
  if (!source) return std::nullopt;
  dist::Score total;
  for (int64_t index = 0; index < dataset().validation_batches; ++index) {
    if (gives_up && gives_up()) return std::nullopt;
    const dist::Score score = step_.evaluate(batch_of(validation_batches_, *source, index));
    total = {total.loss + score.loss, total.targets + score.targets};
  }
  return total.loss / total.targets;
}

}  // namespace quern::trainers
