#include <algorithm>

#include <fmt/ranges.h>

#include <quern/trainers/commands/commands.h>
#include <quern/trainers/data/dataset.h>

namespace quern::trainers {
namespace {

/// A control character would be invisible, or would steer the terminal.
std::string visible(std::string_view text) {
  std::string shown;
  for (const char c : text) {
    const bool control = (c >= 0 && c < ' ' && c != '\n' && c != '\t') || c == '\x7f';
    shown += control ? fmt::format("\\x{:02x}", static_cast<int>(c)) : std::string{c};
  }
  return shown;
}

/// The inputs [begin, end), and the last target if the sample ends there. Those that are scored stand in brackets.
std::string document_text(const HostBatch& sample, size_t begin, size_t end, const Tokenizer& tokenizer) {
  if (end == sample.inputs.size() && sample.targets.back() != unscored) ++end;
  StreamDecoder decoder(tokenizer);
  std::string text;
  bool open = false;
  for (size_t i = begin; i < end; ++i) {
    const bool scored = i > 0 && sample.targets[i - 1] != unscored;
    if (scored != open) text += scored ? "⟦" : "⟧";
    open = scored;
    text += decoder.push(i < sample.inputs.size() ? sample.inputs[i] : sample.targets.back());
  }
  return visible(text + decoder.finish()) + (open ? "⟧" : "");
}

void print_text(const HostBatch& sample, const Tokenizer& tokenizer) {
  const std::vector<int32_t>& positions = sample.positions;
  const size_t padded = std::ranges::count(positions, padding);
  const size_t used = sample.inputs.size() - padded;
  for (size_t begin = 0, end = 1; end <= used; ++end) {
    if (end < used && (positions.empty() || positions[end] != 0)) continue;
    fmt::print("{}{}\n", begin > 0 ? "--- next document\n" : "", document_text(sample, begin, end, tokenizer));
    begin = end;
  }
  if (padded > 0) fmt::print("--- {} token{} of padding\n", padded, padded == 1 ? "" : "s");
}

void print_ids(const HostBatch& sample) {
  fmt::print("inputs {}\ntargets {}\n", fmt::join(sample.inputs, " "), fmt::join(sample.targets, " "));
  if (!sample.positions.empty()) fmt::print("positions {}\n", fmt::join(sample.positions, " "));
}

}  // namespace

void inspect(const std::vector<std::string>& words, const InspectRequest& request) {
  const Config config = load_words(words);
  const Dataset dataset = open_dataset(config);
  if (request.step < 1 || request.step > dataset.steps) {
    reject("--step is {}, but the run has the steps 1 to {}", request.step, dataset.steps);
  }
  const bool as_text = dataset.tokenizer && !request.ids;
  const int64_t count = config.training.global_batch_size;
  fmt::print("step {} of {}; {}\n", request.step, dataset.steps,
             as_text ? "the tokens in ⟦ ⟧ are scored" : "a target of -100 is not scored");
  HostBatch sample;
  for (int64_t i = 0; i < count; ++i) {
    dataset.train.read((request.step - 1) * count + i, 1, sample);
    fmt::print("\n=== sample {} of {}: {} of {} targets are scored\n", i + 1, count,
               config.data.seq_len - std::ranges::count(sample.targets, unscored), config.data.seq_len);
    if (as_text) {
      print_text(sample, *dataset.tokenizer);
    } else {
      print_ids(sample);
    }
  }
}

}  // namespace quern::trainers
