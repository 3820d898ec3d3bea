#include <quern/nn/lora.h>
#include <quern/trainers/checkpoints/export_folder.h>
#include <quern/trainers/checkpoints/saved_model.h>
#include <quern/trainers/commands/commands.h>

namespace quern::trainers {

void export_run(const ExportRequest& request) {
  const std::filesystem::path out = request.out_dir;
  const auto [model, checkpoint, companions] = load_saved_model(request.run_dir, {Device::cpu}, request.step);
  const auto base = checkpoint.notes().find(base_model_note);
  check_export_folder(out, base != checkpoint.notes().end() ? base->second : "");
  const DType dtype = checkpoint.notes().at("checkpoint.export_dtype") == "bf16" ? DType::bf16 : DType::f32;
  if (!request.adapter) {
    export_folder(*model, companions, out, dtype);
  } else if (base != checkpoint.notes().end() && !nn::adapted_weights(*model).empty()) {
    export_adapter_folder(*model, companions, out, base->second);
  } else {
    reject("--adapter needs a run with model.lora and model.from_pretrained, which {} is not", request.run_dir);
  }
  fmt::print("exported step {} to {}\n", checkpoint.step(), request.out_dir);
}

}  // namespace quern::trainers
