#include <array>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <sstream>

#include <nlohmann/json.hpp>
#include <sys/wait.h>

#include <quern/core/device.h>
#include <quern/core/io/safetensors.h>

#include "run_train.h"

namespace quern::testing {

int wait_for(std::FILE* pipe) {
  const int status = pclose(pipe);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

TrainTest::TrainTest() {
  std::string text;
  for (int n = 0; n < 600; ++n) text += fmt::format("{} and {} make {}.\n", n % 7, n % 11, n % 7 + n % 11);
  write("text.txt", text);
  write("run.yaml", fmt::format(R"(run: {{device: {}, deterministic: true}}
model: {{model_type: llama, num_hidden_layers: 2, hidden_size: 32, intermediate_size: 48, num_attention_heads: 2}}
data: {{train: text.txt, validation_fraction: 0.05, seq_len: 16}}
training: {{steps: 4, global_batch_size: 12, precision: fp32}}
optimizer: {{lr: 1e-2}}
logging: {{interval: 1}}
)",
                                default_device()));
}

std::string TrainTest::launcher(int ranks, const std::string& name) {
  const auto program = std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../.." / name;
  const std::string mpirun = fmt::format("mpirun --oversubscribe --allow-run-as-root -np {} ", ranks);
  return fmt::format("{}'{}'", ranks > 1 ? mpirun : "", program.string());
}

Finished TrainTest::shell(const std::string& command) const {
  const std::string line = fmt::format("cd '{}' && export XDG_CACHE_HOME=\"$PWD/cache\" && {{ {}\n}} 2>&1 </dev/null",
                                       folder.path().string(), command);
  std::FILE* pipe = popen(line.c_str(), "r");  // NOLINT(bugprone-command-processor)
  require(pipe != nullptr, "cannot run {}", command);
  Finished finished;
  std::array<char, 4096> buffer{};  // not by lines, since Open MPI 5 prints NULs
  while (const size_t count = std::fread(buffer.data(), 1, buffer.size(), pipe))
    finished.output.append(buffer.data(), count);
  finished.status = wait_for(pipe);
  return finished;
}

void TrainTest::write(const std::filesystem::path& name, const std::string& text) const {
  std::ofstream(folder / name, std::ios::binary) << text;
}

std::string TrainTest::read(const std::filesystem::path& name) const {
  std::ostringstream text;
  text << std::ifstream(folder / name, std::ios::binary).rdbuf();
  return text.str();
}

std::vector<Record> TrainTest::metrics(const std::filesystem::path& run) const {
  std::vector<Record> records;
  std::istringstream lines(read(run / "metrics.jsonl"));
  for (std::string line; std::getline(lines, line);) {
    const auto object = nlohmann::json::parse(line);
    Record& record = records.emplace_back();
    for (const auto& [key, value] : object.items()) record[key] = value.is_null() ? NAN : value.get<double>();
  }
  return records;
}

std::map<std::string, std::vector<float>> TrainTest::exported(const std::filesystem::path& run) const {
  const safetensors::Reader file(folder / run / "hf/model.safetensors");
  std::map<std::string, std::vector<float>> tensors;
  for (const auto& [name, tensor] : file.tensors()) tensors[name] = tensor.values();
  return tensors;
}

::testing::AssertionResult says_once(const Finished& finished, int status, const std::string& text) {
  const size_t first = finished.output.find(text);
  if (finished.status == status && first != std::string::npos && first == finished.output.rfind(text))
    return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "it ended with " << finished.status << ", after:\n" << finished.output;
}

}  // namespace quern::testing
