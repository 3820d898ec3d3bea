#include <algorithm>
#include <set>
#include <sstream>

#include <fmt/ranges.h>

#include <quern/core/io/safetensors.h>
#include <quern/core/raw.h>
#include <quern/dist/checkpoint/folder.h>
#include <quern/dist/checkpoint/holdings.h>
#include <quern/dist/checkpoint/index.h>
#include <quern/dist/comm/channel.h>
#include <quern/nn/fp8.h>

namespace quern::dist {
namespace {

namespace fs = std::filesystem;
using namespace checkpoint;

/// For reading files, in which any fault is damage.
auto as_damage(const auto& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw DamagedCheckpoint(error.what());
  }
}

/// Like `together`, but damage that any rank finds is a DamagedCheckpoint on all.
void check_together(const World& world, const std::function<void()>& work) {
  std::string own;
  together(world, [&] {
    try {
      work();
    } catch (const DamagedCheckpoint& damage) {
      own = damage.what();
    }
  });
  for (const std::string& damage : world.share(own)) {
    if (!damage.empty()) throw AgreedError<DamagedCheckpoint>(damage);
  }
}

/// Elements in a mapped file that have matched their checksums.
struct Stretch {
  const safetensors::StoredTensor* stored = nullptr;
  int64_t first = 0;
  int64_t count = 0;
};

/// Opens only the files, and touches only the blocks, that are asked for.
class Shards {
 public:
  explicit Shards(fs::path folder) : folder_(std::move(folder)) {}

  std::vector<Stretch> find(const std::string& name, const SavedTensor& tensor, int64_t begin, int64_t end) {
    std::vector<Stretch> stretches;
    for (const Piece& piece : tensor.pieces) {
      const int64_t first = std::max(begin, piece.begin) - piece.begin;
      const int64_t last = std::min(end, piece.begin + piece.count) - piece.begin;
      if (first < last) stretches.push_back({&checked(name, piece, first, last), first, last - first});
    }
    return stretches;
  }

 private:
  const safetensors::StoredTensor& checked(const std::string& name, const Piece& piece, int64_t first, int64_t last) {
    const safetensors::Reader& file = files_.try_emplace(piece.file, folder_ / piece.file).first->second;
    const safetensors::StoredTensor& stored = file.at(name);
    bool intact = stored.dtype == "F32" && stored.numel == piece.count;
    for (int64_t block = first / block_elements; intact && block * block_elements < last; ++block) {
      const int64_t count = std::min(block_elements, piece.count - block * block_elements);
      intact = checksum(stored.bytes.subspan(4 * block * block_elements, 4 * count)) == piece.checksums[block];
    }
    if (!intact) reject("{}: {} does not match its checksum", file.path().string(), name);
    return stored;
  }

  fs::path folder_;
  std::map<std::string, safetensors::Reader> files_;
};

void check_fit(const fs::path& folder, const SavedTensors& saved, const std::vector<Holding>& holdings,
               bool fresh_moments) {
  std::vector<std::string> faults;
  std::set<std::string_view> names;
  for (const auto& [name, parameter, values, is_moment] : holdings) {
    names.insert(name);
    const auto found = saved.find(name);
    if (found == saved.end()) {
      if (is_moment ? !fresh_moments : name != nn::Fp8::scales_name) faults.push_back("it lacks " + name);
    } else if (const auto& shape = found->second.shape; !is_moment && !std::ranges::equal(shape, parameter.shape())) {
      faults.push_back(fmt::format("{} is [{}] and not {}", name, fmt::join(shape, ", "), parameter.shape()));
    }
  }
  for (const auto& [name, tensor] : saved) {
    if (!name.contains(moment_separator) && !names.contains(name) && name != nn::Fp8::scales_name)
      faults.push_back("the model lacks " + name);
  }
  if (faults.empty()) return;
  const std::span shown = std::span(faults).first(std::min<size_t>(faults.size(), 4));
  reject("{} does not fit the model: {}{}", folder.string(), fmt::join(shown, "; "),
         shown.size() < faults.size() ? fmt::format("; and {} more", faults.size() - shown.size()) : "");
}

/// What no stretch covers becomes zero.
void set(const Holding& holding, const std::vector<Stretch>& stretches) {
  std::vector<float> values(holding.values.numel());
  for (int64_t done = 0; const auto& [stored, first, count] : stretches) {
    stored->read(first, std::span(values).subspan(done, count));
    done += count;
  }
  const Device device = holding.values.device();
  const Tensor part = Tensor::from(values, holding.values.shape(), device);
  if (holding.is_moment) {
    raw::copy(part, holding.values);
  } else {
    holding.parameter.assign_shard(part);
  }
  synchronize(device);  // else queued copies could hold the whole shard in host memory
}

}  // namespace

Checkpoint::Checkpoint(fs::path folder)
    : folder_(std::move(folder)), index_(std::make_shared<Index>(read_index(folder_))) {}

int64_t Checkpoint::step() const { return index_->optimizer.steps; }

std::optional<double> Checkpoint::score() const { return index_->score; }

const Texts& Checkpoint::notes() const { return index_->notes; }

Texts Checkpoint::files() const {
  return as_damage([&] {
    Texts texts;
    for (const auto& [name, sum] : index_->files) {
      const MappedFile file(folder_ / name);
      if (checksum(file.text()) != sum) reject("{} does not match its checksum", file.path().string());
      texts[name] = file.text();
    }
    return texts;
  });
}

void Checkpoint::load(nn::ModuleBase& model, const World& world, const LoadOptions& options) const {
  world.agree({fmt::format("loads step {} (index {}){}", step(), index_->identity,
                           options.optimizer != nullptr ? "" : " without an optimizer")});
  const std::vector<Holding> holdings = holdings_of(model, options.optimizer, world);
  Shards shards(folder_);
  std::vector<std::vector<Stretch>> sources(holdings.size());
  bool has_moments = options.optimizer == nullptr || options.optimizer->moment_names().empty();
  check_together(world, [&] {
    check_fit(folder_, index_->tensors, holdings, options.fresh_moments);
    if (world.rank() == 0) files();
    for (size_t i = 0; i < holdings.size(); ++i) {
      const auto& [name, parameter, values, is_moment] = holdings[i];
      const auto saved = index_->tensors.find(name);
      if (saved == index_->tensors.end()) continue;
      has_moments |= is_moment;
      const int64_t begin = parameter.shard().begin;
      const int64_t end = begin + values.numel();
      sources[i] = as_damage([&] { return shards.find(saved->first, saved->second, begin, end); });
    }
  });

  for (size_t i = 0; i < holdings.size(); ++i) set(holdings[i], sources[i]);
  if (options.optimizer == nullptr) return;
  nn::OptimizerCounters counters = index_->optimizer;
  if (!has_moments) counters.updates = 0;
  options.optimizer->set_counters(counters);
}

Search use_newest_checkpoint(const fs::path& root, const World& world,
                             const std::function<void(const Checkpoint&)>& use) {
  world.agree({"looks for a checkpoint"});
  std::string newest_first;
  together(world, [&] {
    if (world.rank() > 0) return;
    for (const auto& [step, folder] : list_checkpoints(root)) newest_first.insert(0, fmt::format("{} ", step));
  });
  std::istringstream steps(world.share(newest_first).front());

  Search search;
  std::string faults;
  for (int64_t step = 0; steps >> step;) {
    const fs::path folder = folder_of(root, step);
    try {
      check_together(world, [&] {
        if (const int64_t held = search.found.emplace(folder).step(); held != step)
          throw DamagedCheckpoint(fmt::format("{} is the index of step {}", (folder / index_name).string(), held));
      });
      use(*search.found);
      return search;
    } catch (const DamagedCheckpoint& damage) {
      search.damaged[folder] = damage.what();
      faults += fmt::format("\n  {}", damage.what());
    }
  }
  together(world, [&] {
    if (!faults.empty()) reject("every checkpoint in {} is damaged:{}", root.string(), faults);
  });
  return search;
}

}  // namespace quern::dist
