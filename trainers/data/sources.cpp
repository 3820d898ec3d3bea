#include <algorithm>
#include <cmath>
#include <map>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <quern/trainers/blaming.h>
#include <quern/trainers/data/cache.h>
#include <quern/trainers/data/packs.h>
#include <quern/trainers/data/sources.h>
#include <quern/trainers/data/windows.h>

namespace quern::trainers {
namespace {

/// The files that share one weight: running text, records to pack, or both.
struct Corpus {
  std::string key;
  std::string name;
  std::shared_ptr<const TokenStream> stream;
  std::shared_ptr<const RecordList> records;
};

/// The tokenizer's, or else the model's if the config gives one.
std::optional<int32_t> end_of_document(const Config& config) {
  if (config.data.tokenizer && config.data.tokenizer->eos()) return config.data.tokenizer->eos();
  const auto id = nlohmann::json::parse(config.model.decoder.json)["eos_token_id"];
  const auto first = id.is_array() && !id.empty() ? id.front() : id;
  return first.is_number_integer() ? std::optional(first.get<int32_t>()) : std::nullopt;
}

std::shared_ptr<const TokenStream> open_stream(std::span<const DataFile> files, const Config& config) {
  const DataConfig& data = config.data;
  const auto eos = end_of_document(config);
  const auto is_read_in_place = [&](const DataFile& file) {
    return file.kind == FileKind::tokens || (file.kind == FileKind::text && data.tokenizer->is_bytes());
  };
  std::vector<TokenFile> parts;
  for (auto file = files.begin(); file != files.end();) {
    const auto next = std::find_if(file, files.end(), is_read_in_place);
    for (CachedGroup& group : open_cached({file, next}, config)) parts.push_back(std::move(group.tokens));
    if (next == files.end()) break;
    parts.push_back(next->kind == FileKind::text ? TokenFile::bytes(next->path)
                                                 : TokenFile::open(next->path, data.token_dtype));
    if (data.document_mask == true && !parts.back().index && !eos) {
      reject("data.document_mask is true, but {} does not say where its documents end; set model.eos_token_id",
             next->path.string());
    }
    file = next + 1;
  }
  return std::make_shared<TokenStream>(std::move(parts), config.model.decoder.vocab_size, eos);
}

class Opener {
 public:
  explicit Opener(const Config& config) : config_(config), data_(config.data) {}

  Sources open() && {
    add("data.train", data_.train);
    add("data.validation", data_.validation);
    return std::move(sources_);
  }

 private:
  enum class Part : uint8_t { training, held_out, validation };

  /// Entries without weights are one corpus.
  void add(const std::string& key, std::span<const DataEntry> entries) {
    while (!entries.empty()) {
      const std::optional<double> weight = entries[0].weight;
      const size_t count = weight ? 1 : entries.size();
      const Corpus corpus = blaming(config_.cite(key), [&] { return open_corpus(key, entries.first(count)); });
      add(corpus, key == "data.train" ? Part::training : Part::validation, weight);
      if (data_.validation_fraction > 0) add(corpus, Part::held_out, weight);
      entries = entries.subspan(count);
    }
  }

  Corpus open_corpus(const std::string& key, std::span<const DataEntry> entries) {
    Corpus corpus{key};
    std::vector<DataFile> running;
    std::vector<DataFile> packed;
    for (const DataEntry& entry : entries) {
      corpus.name += (corpus.name.empty() ? "" : ", ") + entry.path.string();
      for (DataFile& file : find_files(entry.path, data_)) {
        claim(file.path, entry, key == "data.validation");
        sources_.has_chats = sources_.has_chats || file.kind == FileKind::chats;
        (is_packed(file.kind) ? packed : running).push_back(std::move(file));
      }
    }
    if (!running.empty()) corpus.stream = open_stream(running, config_);
    if (!packed.empty()) corpus.records = std::make_shared<RecordList>(open_cached(packed, config_));
    return corpus;
  }

  /// What is validated on is not trained on, unless both keys name it in the same words.
  void claim(const std::filesystem::path& file, const DataEntry& entry, bool validates) {
    const auto [first, is_new] = entry_of_.emplace(canonical(file), entry.path);
    if (is_new || (entry.weight && first->second == entry.path)) return;  // such entries hold out the same tail
    if (data_.validation_fraction > 0)
      reject("{} is given twice, so its part that data.validation_fraction holds out would be trained on",
             file.string());
    if (validates && first->second != entry.path && std::ranges::contains(data_.train, first->second, &DataEntry::path))
      reject("{} is trained on too, as part of {}; keep the two apart", file.string(), first->second.string());
  }

  /// Running text and records split their corpus's weight by their numbers of samples.
  void add(const Corpus& corpus, Part part, std::optional<double> weight) {
    std::vector<std::shared_ptr<const Source>> sources;
    if (corpus.stream) sources.push_back(cut(corpus, part));
    if (corpus.records) sources.push_back(pack(corpus, part));
    double total = 0;
    for (const auto& source : sources) total += static_cast<double>(source->size());
    for (const auto& source : sources) {
      const auto size = static_cast<double>(source->size());
      (part == Part::training ? sources_.train : sources_.validation)
          .push_back({source, weight ? *weight * (size / total) : size});
    }
  }

  std::pair<int64_t, int64_t> range_of(Part part, int64_t size) const {
    const int64_t cut = size - static_cast<int64_t>(ceil_product(data_.validation_fraction, static_cast<double>(size)));
    return {part == Part::held_out ? cut : 0, part == Part::held_out ? size : cut};
  }

  /// Blames the fraction only if the whole would have been enough.
  std::string shortage(const Corpus& corpus, Part part, bool whole_suffices, std::string_view amount) const {
    const bool fraction = whole_suffices && data_.validation_fraction > 0;
    return fmt::format("{} gives {} of {} for {}", config_.cite(fraction ? "data.validation_fraction" : corpus.key),
                       amount, corpus.name, part == Part::training ? "training" : "validation");
  }

  std::shared_ptr<const Source> cut(const Corpus& corpus, Part part) const {
    const auto [begin, end] = range_of(part, corpus.stream->size());
    if (end - begin <= data_.seq_len) {
      reject("{}, but one sample with data.seq_len {} needs {}",
             shortage(corpus, part, corpus.stream->size() > data_.seq_len, fmt::format("{} tokens", end - begin)),
             data_.seq_len, data_.seq_len + 1);
    }
    return std::make_shared<Windows>(corpus.stream, begin, end, data_);
  }

  std::shared_ptr<const Source> pack(const Corpus& corpus, Part part) {
    const std::pair range = range_of(part, corpus.records->size());
    std::optional<uint64_t> seed;
    if (part == Part::training && data_.shuffle) seed = config_.run.seed;
    const auto packs = blaming(config_.cite(corpus.key), [&] {
      return std::make_shared<Packs>(corpus.records, range.first, range.second, data_, seed);
    });
    if (!packs->has_targets()) {
      const int64_t count = range.second - range.first;
      reject("{}, and none has a scored token within data.seq_len {}",
             shortage(corpus, part, count == 0, fmt::format("{} records", count)), data_.seq_len);
    }
    sources_.truncated += packs->truncated();
    sources_.dropped += packs->dropped();
    return packs;
  }

  const Config& config_;
  const DataConfig& data_;
  Sources sources_;
  std::map<std::filesystem::path, std::filesystem::path> entry_of_;  ///< for each file, the first entry that has it
};

}  // namespace

Sources open_sources(const Config& config) { return Opener(config).open(); }

double ceil_product(double fraction, double count) { return std::ceil(fraction * count * (1 - 1e-15)); }

}  // namespace quern::trainers
