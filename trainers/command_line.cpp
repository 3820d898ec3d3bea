#include <CLI/CLI.hpp>

#include <quern/trainers/command_line.h>
#include <quern/trainers/commands/commands.h>
#include <quern/trainers/config/config.h>
#include <quern/trainers/failure.h>

namespace quern::trainers {
namespace {

void add_config_words(CLI::App& command, std::vector<std::string>& words) {
  command.add_option("CONFIG", words, "YAML files and section.key=value overrides; later ones win")->type_name("");
}

/// Throws an InputError for a bad command line.
void parse_and_run(int argc, char** argv, const Callbacks& callbacks, const dist::World& world) {
  CLI::App app("Trains a language model. Under mpirun or srun, it does so on every rank.", "train");
  app.require_subcommand(0, 1);
  std::vector<std::string> words;
  add_config_words(app, words);

  CLI::App& eval = *app.add_subcommand("eval", "Prints the validation loss, of the newest checkpoint if there is one");
  add_config_words(eval, words);

  CLI::App& generating = *app.add_subcommand("generate", "Prints a model's text, as it comes");
  GenerateRequest asked;
  generating.add_option("MODEL_OR_RUN_DIR", asked.folder, "A Hugging Face folder or a run's")
      ->required()
      ->type_name("");
  generating.add_option("--prompt", asked.prompt, "What to go on from")->required();
  generating.add_flag("--chat", asked.chat, "Answers the prompt as a user's message");
  generating.add_option("--max-tokens", asked.max_tokens, "At most")->type_name("N")->capture_default_str();
  generating.add_option("--temperature", asked.temperature, "0 is greedy")->type_name("T")->capture_default_str();
  generating.add_option("--seed", asked.seed, "Of the draws")->type_name("S")->capture_default_str();
  generating.add_option("--device", asked.device, "As run.device")->check(CLI::IsMember({"auto", "cpu", "cuda"}));

  CLI::App& exporting = *app.add_subcommand("export", "Writes a run's checkpoint as a Hugging Face folder");
  ExportRequest exported;
  exporting.add_option("RUN_DIR", exported.run_dir, "The folder of the run")->required()->type_name("");
  exporting.add_option("OUT_DIR", exported.out_dir, "Where to write")->required()->type_name("");
  exporting.add_option("--step", exported.step, "Instead of the newest")->type_name("N|best");
  exporting.add_flag("--adapter", exported.adapter, "Writes LoRA's adapters alone, for PEFT, instead of merging them");

  CLI::App& preparing = *app.add_subcommand("prepare", "Tokenizes text into Megatron's PREFIX.bin and PREFIX.idx");
  PrepareRequest prepared;
  preparing.add_option("INPUT", words, "Text or .jsonl files, or globs")->required()->type_name("");
  preparing.add_option("--tokenizer", prepared.tokenizer, "A tokenizer.json, or bytes")->required()->type_name("FILE");
  preparing.add_option("--out", prepared.prefix, "Where to write")->required()->type_name("PREFIX");
  preparing.add_option("--format", prepared.format, "As data.format")->check(CLI::IsMember({"auto", "text"}));

  CLI::App& inspecting = *app.add_subcommand("inspect", "Prints a step's samples as text, with the loss mask");
  InspectRequest inspected;
  add_config_words(inspecting, words);
  inspecting.add_option("--step", inspected.step, "Steps count from 1")->type_name("N")->capture_default_str();
  inspecting.add_flag("--ids", inspected.ids, "As token ids");

  CLI::App& planning = *app.add_subcommand("plan", "Models a job's memory, traffic and bubble; needs no GPU");
  PlanRequest planned;
  add_config_words(planning, words);
  planning.add_option("--world-size", planned.world_size, "How many GPUs")->type_name("N")->capture_default_str();
  planning.add_option("--memory-gib", planned.memory_gib, "Of each GPU")->type_name("GIB")->capture_default_str();

  CLI::App& report = *app.add_subcommand("report", "Writes one HTML page that overlays the curves of runs");
  std::string page = "report.html";
  report.add_option("RUN_DIR", words, "The folders of the runs")->required()->type_name("");
  report.add_option("--out", page, "Where to write the page")->type_name("FILE")->capture_default_str();

  CLI::App& keys = *app.add_subcommand("keys", "Lists every config key");
  bool markdown = false;
  keys.add_flag("--markdown", markdown, "As the tables of the reference page");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    if (world.rank() == 0) app.exit(help);
    return;
  } catch (const CLI::ParseError& error) {
    together(world, [&] { reject("{}; see train --help", error.what()); });
  }

  const auto on_rank_0 = [&](const auto& command) {
    together(world, [&] {
      if (world.rank() == 0) command();
    });
  };
  if (keys) {
    on_rank_0([&] { fmt::print("{}", markdown ? config_reference() : config_help()); });
  } else if (generating) {
    on_rank_0([&] { generate(asked); });
  } else if (exporting) {
    on_rank_0([&] { export_run(exported); });
  } else if (preparing) {
    on_rank_0([&] { prepare(words, prepared); });
  } else if (inspecting) {
    on_rank_0([&] { inspect(words, inspected); });
  } else if (planning) {
    on_rank_0([&] { plan(words, planned); });
  } else if (report) {
    on_rank_0([&] { write_report(words, page); });
  } else if (eval) {
    evaluate(words, callbacks, world);
  } else {
    train(words, callbacks, world);
  }
}

}  // namespace

int run_command_line(int argc, char** argv, const Callbacks& callbacks) {
  return exit_status_of([&](const dist::World& world) { parse_and_run(argc, argv, callbacks, world); });
}

}  // namespace quern::trainers
