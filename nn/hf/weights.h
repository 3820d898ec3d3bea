// The weights of a Hugging Face folder: model.safetensors, or the shards that model.safetensors.index.json lists.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <quern/nn/models/decoder.h>

namespace quern::nn::hf {

/// Lines for the user, each about something that loading passes over.
using Notes = std::vector<std::string>;

/// The model's parameters without the adapters' and the FP8 scales: those that its files hold.
Parameters base_parameters(ModuleBase& model);

/// Throws an InputError that lists the missing, unexpected, wrong-shaped and quantized tensors.
/// It reads only the files' headers, and the model need not have memory yet.
Notes check_weights(ModuleBase& model, const std::filesystem::path& folder);

/// Checks, and then sets every parameter of a model that has memory, except LoRA's adapters. All processes call it, and
/// each reads only the elements that it holds.
Notes load_weights(ModuleBase& model, const std::filesystem::path& folder);

/// The type of export that rounds none of the folder's matrices: bf16 if they all are, else f32.
DType lossless_dtype(const std::filesystem::path& folder);

struct ExportOptions {
  DType dtype = DType::f32;                ///< routers' biases stay f32
  bool writes = true;                      ///< true on just one process; the others may return before it has finished
  int64_t max_file_bytes = 5'000'000'000;  ///< a tensor is never split, so one that is larger gets a file of its own
};

/// False if the experts balance by a bias that the family lacks in transformers, which would then route differently.
bool can_export(const DecoderConfig& config);

/// Writes config.json and the weights, with any adapters merged into them, in place of any that `folder` holds. All
/// processes call it, and gather one parameter at a time.
void export_model(Decoder& model, const std::filesystem::path& folder, const ExportOptions& options = {});

/// Writes LoRA's adapters alone, as PEFT reads them. `base_model` is the folder or name of the model that they adapt.
/// All processes call it. A model and an adapter are never written to the same folder.
void export_adapter(ModuleBase& model, const std::filesystem::path& folder, const std::string& base_model,
                    const ExportOptions& options = {});

}  // namespace quern::nn::hf
