#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>

#include <quern/trainers/blaming.h>
#include <quern/trainers/commands/commands.h>
#include <quern/trainers/text_model.h>
#include <quern/trainers/tokenizer/chat.h>

namespace quern::trainers {
namespace {

using Clock = std::chrono::steady_clock;

/// Prints text as it comes, up to a mark that may arrive in pieces. An empty mark never comes.
class Printer {
 public:
  explicit Printer(std::string mark) : mark_(std::move(mark)) {}

  /// False once the mark has come.
  bool add(std::string_view piece) {
    held_ += piece;
    const size_t found = mark_.empty() ? std::string::npos : held_.find(mark_);
    if (found != std::string::npos) held_.resize(found);
    size_t ready = 0;
    while (ready < held_.size() && !mark_.starts_with(std::string_view(held_).substr(ready))) ++ready;
    fmt::print("{}", held_.substr(0, ready));
    std::fflush(stdout);
    held_.erase(0, ready);
    return found == std::string::npos;
  }

  void finish(std::string_view piece) const {
    fmt::print("{}{}\n", held_, piece);
    std::fflush(stdout);
  }

 private:
  std::string mark_;
  std::string held_;  ///< it may be the start of the mark
};

nn::Placement placement_for(const std::string& device) {
  if (device == "cuda" && gpu_count() == 0) reject("--device is cuda, but no GPU can be used here");
  if (device == "cpu" || gpu_count() == 0) return {Device::cpu, DType::f32};
  return {Device::cuda, DType::bf16};
}

std::vector<int32_t> encode_prompt(const GenerateRequest& request, const TextModel& loaded, const ChatTemplate* chat) {
  const Tokenizer& tokenizer = loaded.tokenizer;
  std::vector<int32_t> ids;
  if (chat == nullptr) ids.assign(tokenizer.prefix().begin(), tokenizer.prefix().end());
  blaming("--prompt", [&] {
    const std::array question{Message{"user", request.prompt}};
    tokenizer.encode(chat != nullptr ? chat->generation_prompt(question) : request.prompt, Specials::without, ids);
    if (ids.empty()) reject("it is empty, and this tokenizer adds no BOS; give some text");
    if (const int32_t id = std::ranges::max(ids); id >= loaded.model->config().vocab_size)
      reject("it holds token {}, but the model's vocab_size is {}", id, loaded.model->config().vocab_size);
  });
  if (std::ssize(ids) > loaded.window)
    fmt::print(stderr, "warning: the model sees only the last {} of the prompt's {} tokens\n", loaded.window,
               ids.size());
  return ids;
}

}  // namespace

void generate(const GenerateRequest& request) {
  if (request.max_tokens < 1) reject("--max-tokens is {}; it must be at least 1", request.max_tokens);
  if (!std::isfinite(request.temperature) || request.temperature < 0)
    reject("--temperature is {}; it must be above 0, or 0 for the likeliest token", request.temperature);
  const TextModel loaded = TextModel::load(request.folder, placement_for(request.device));
  std::optional<ChatTemplate> chat;
  if (request.chat) {
    if (loaded.tokenizer.chat_template().empty()) reject("{} has no chat template; leave out --chat", request.folder);
    chat.emplace(loaded.tokenizer, ChatFormat::automatic);
  }
  const std::vector<int32_t> prompt = encode_prompt(request, loaded, chat ? &*chat : nullptr);

  StreamDecoder decoder(loaded.tokenizer);
  Printer printer(chat ? chat->end_of_turn() : "");
  if (!chat) {
    for (const int32_t id : prompt) decoder.push(id);
    printer.add(request.prompt);
  }
  const Clock::time_point start = Clock::now();
  const std::vector<int32_t> text =
      nn::generate(*loaded.model, prompt,
                   {.max_tokens = request.max_tokens,
                    .temperature = request.temperature,
                    .seed = request.seed,
                    .stop_tokens = loaded.stop_tokens,
                    .vocab_size = loaded.tokenizer.vocab_size(),
                    .window = loaded.window,
                    .on_token = [&](int32_t id) { return printer.add(decoder.push(id)); }});
  printer.finish(decoder.finish());
  const double rate = static_cast<double>(text.size()) / std::chrono::duration<double>(Clock::now() - start).count();
  fmt::print(stderr, "tokens {} | {:.1f} tok/s{}\n", text.size(), rate,
             std::ssize(text) == request.max_tokens ? " | stopped by --max-tokens" : "");
}

}  // namespace quern::trainers
