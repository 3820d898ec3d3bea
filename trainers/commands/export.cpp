#include <quern/trainers/checkpoints/saved_model.h>
#include <quern/trainers/commands/commands.h>

namespace quern::trainers {

void export_run(const ExportRequest& request, const dist::World& world) {
  together(world, [&] {
    if (world.rank() > 0) return;
    const std::filesystem::path out = request.out_dir;
    if (exists(out) && (!is_directory(out) || holds_checkpoint(out)))
      reject("cannot export to {}, which is {}; give a folder of its own", request.out_dir,
             is_directory(out) ? "a run's" : "a file");
    const auto [model, checkpoint, tokenizer_files] = load_saved_model(request.run_dir, {Device::cpu}, request.step);
    const DType dtype = checkpoint.notes().at("checkpoint.export_dtype") == "bf16" ? DType::bf16 : DType::f32;
    if (!request.adapter) {
      export_folder(*model, tokenizer_files, out, dtype);
    } else if (checkpoint.notes().contains(base_model_note)) {
      export_adapter_folder(*model, tokenizer_files, out, checkpoint.notes().at(base_model_note));
    } else {
      reject("--adapter needs a run with model.lora and model.from_pretrained, which {} is not", request.run_dir);
    }
    fmt::print("exported step {} to {}\n", checkpoint.step(), request.out_dir);
  });
}

}  // namespace quern::trainers
