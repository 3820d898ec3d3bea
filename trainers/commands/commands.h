// What `train` can do. `words` are config files and overrides, as on the command line.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <quern/dist/world.h>
#include <quern/trainers/callbacks.h>

namespace quern::trainers {

// All ranks call these two, and one process each of the others.
void train(const std::vector<std::string>& words, const Callbacks& callbacks, const dist::World& world);
void evaluate(const std::vector<std::string>& words, const Callbacks& callbacks, const dist::World& world);

/// Writes the page that compares these runs to the file `out`.
void write_report(const std::vector<std::string>& run_dirs, const std::string& out);

struct ExportRequest {
  std::string run_dir;
  std::string out_dir;
  std::string step;      ///< a number, "best", or empty for the newest
  bool adapter = false;  ///< LoRA's adapters alone
};
/// Writes a checkpoint as a Hugging Face folder.
void export_run(const ExportRequest& request);

struct GenerateRequest {
  std::string folder;  ///< a Hugging Face model's, or a run's
  std::string prompt;
  bool chat = false;
  int64_t max_tokens = 200;
  double temperature = 0;
  uint64_t seed = 0;
  std::string device = "auto";
};
/// Prints the model's text as it comes.
void generate(const GenerateRequest& request);

struct PrepareRequest {
  std::string tokenizer;
  std::string prefix;
  std::string format = "auto";
};
/// Tokenizes text into Megatron's PREFIX.bin and PREFIX.idx.
void prepare(const std::vector<std::string>& inputs, const PrepareRequest& request);

struct InspectRequest {
  int64_t step = 1;
  bool ids = false;
};
/// Prints the samples of one step.
void inspect(const std::vector<std::string>& words, const InspectRequest& request);

struct PlanRequest {
  int world_size = 1;
  double memory_gib = 79.2;  ///< what an 80 GB card offers
};
/// Prints each stage's modelled memory and traffic, the pipeline's bubble, and whether the job fits.
void plan(const std::vector<std::string>& words, const PlanRequest& request);

}  // namespace quern::trainers
