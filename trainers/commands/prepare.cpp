#include <quern/trainers/blaming.h>
#include <quern/trainers/commands/commands.h>
#include <quern/trainers/data/records.h>
#include <quern/trainers/data/tokenize.h>

namespace quern::trainers {
namespace {

std::vector<DataFile> find_inputs(const std::vector<std::string>& patterns, const DataConfig& data) {
  std::vector<DataFile> files;
  for (const std::string& pattern : patterns) {
    for (DataFile& file : find_files(pattern, data)) {
      if (file.kind == FileKind::tokens) reject("{} holds tokens already; name it in data.train", file.path.string());
      if (is_packed(file.kind)) {
        reject(
            "{} has records with {}, whose loss mask Megatron's format cannot hold; name the file in data.train, "
            "which tokenizes it once and keeps the mask",
            file.path.string(), fields_of(file.kind, data));
      }
      files.push_back(std::move(file));
    }
  }
  return files;
}

void check_prefix(const std::filesystem::path& prefix, const std::vector<DataFile>& inputs) {
  if (!prefix.has_filename()) reject("--out is {}, but must end in a name, as in data/corpus", prefix.string());
  std::error_code error;
  for (const DataFile& input : inputs) {
    for (const char* extension : {".bin", ".idx"}) {
      if (equivalent(input.path, prefix.string() + extension, error)) {
        reject("--out is {}, which would replace the input {}", prefix.string(), input.path.string());
      }
    }
  }
  create_directories(absolute(prefix).parent_path(), error);
  if (error) reject("--out is {}, whose folder cannot be made: {}", prefix.string(), error.message());
}

}  // namespace

void prepare(const std::vector<std::string>& inputs, const PrepareRequest& request) {
  const DataConfig data{.tokenizer = blaming("--tokenizer", [&] { return open_tokenizer(request.tokenizer); }),
                        .format = request.format == "text" ? DataFormat::text : DataFormat::automatic,
                        .prompt_field = "prompt",
                        .response_field = "response"};
  const std::vector<DataFile> files = find_inputs(inputs, data);
  check_prefix(request.prefix, files);
  const auto [documents, tokens] = tokenize(files, data, data.tokenizer->vocab_size(), request.prefix);
  fmt::print("wrote {0}.bin and {0}.idx: {1} tokens in {2} document{3}\n", request.prefix, tokens, documents,
             documents == 1 ? "" : "s");
}

}  // namespace quern::trainers
