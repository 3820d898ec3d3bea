// Hugging Face folders as `train` writes them: the weights, and the files that go with them.
#pragma once

#include <quern/dist/checkpoint.h>
#include <quern/nn/models/decoder.h>

namespace quern::trainers {

/// Throws an InputError if an export to `folder` would replace anything but an earlier export, or the model that the
/// run started from, which is `base` unless that is empty.
void check_export_folder(const std::filesystem::path& folder, const std::filesystem::path& base);

/// All processes that share the model call it, and one `writes`. The companions are the tokenizer's files and the like.
void export_folder(nn::Decoder& model, const dist::Texts& companions, const std::filesystem::path& folder, DType dtype,
                   bool writes = true);
/// The same for LoRA's adapters alone.
void export_adapter_folder(nn::Decoder& model, const dist::Texts& companions, const std::filesystem::path& folder,
                           const std::string& base_model, bool writes = true);

}  // namespace quern::trainers
