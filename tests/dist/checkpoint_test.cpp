#include <fstream>
#include <set>

#include <gmock/gmock.h>

#include <quern/core/io/safetensors.h>
#include <quern/core/launch.h>
#include <quern/core/raw.h>
#include <quern/dist/checkpoint/holdings.h>
#include <quern/dist/checkpoint/index.h>

#include "models.h"
#include "scratch.h"

namespace quern::testing {
namespace {

namespace fs = std::filesystem;
using dist::Checkpointer;
using ::testing::HasSubstr;

const Recipe adamw{.adamw = nn::AdamWOptions{
                       .lr = 0.01, .max_grad_norm = 1, .schedule = {.type = Schedule::Type::cosine, .total_steps = 8}}};

Recipe laid_out(const dist::ShardOptions& shard) {
  Recipe recipe = adamw;
  recipe.shard = shard;
  return recipe;
}

/// Every weight and moment, whole, by global name.
Weights state_of(const Training& training) {
  Weights state;
  for (const auto& holding :
       dist::checkpoint::holdings_of(*training.model, training.optimizer.get(), training.layout->mesh().world())) {
    const nn::Shard& shard = holding.parameter.shard();
    const Tensor whole = Tensor::zeros({holding.parameter.shape().numel()});
    if (shard.counted) raw::copy(holding.values, raw::slice(whole, 0, shard.begin, shard.begin + shard.master.numel()));
    training.layout->sum_over_processes(whole);
    state[holding.name] = whole.values();
  }
  return state;
}

void train_to(int64_t last, Training& training, const MakeBatch& make_batch = tokens) {
  for (int64_t step = training.optimizer->counters().steps + 1; step <= last; ++step)
    (*training.step)(training.share_of(make_batch(step)));
}

void flip_byte(const fs::path& path, int64_t from_end) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(-from_end, std::ios::end).get();
  file.seekp(-from_end, std::ios::end).put(static_cast<char>(byte ^ 1));
}

class Checkpoints : public ::testing::Test {
 protected:
  void TearDown() override { job().share(""); }

  Checkpointer saver_of(const Training& training, const dist::CheckpointerOptions& options = {}) const {
    return {root, *training.model, *training.optimizer, training.layout->mesh().world(), options};
  }
  /// While the other ranks wait.
  static void on_one_rank(const std::function<void()>& work) {
    job().share("");
    together(job(), [&] {
      if (job().rank() == 0) work();
    });
  }
  /// Of the root's entries, as all ranks see them at one time.
  std::set<std::string> names() const {
    std::set<std::string> all;
    for (const fs::path& path : fs::directory_iterator(root)) all.insert(path.filename());
    job().share("");
    return all;
  }

  Scratch own;
  fs::path root = job().share(own / "checkpoints").front();
};

TEST_F(Checkpoints, ResumingChangesNoBitUnderAnyStrategy) {
  for (const dist::Strategy strategy : all_strategies) {
    Recipe recipe = laid_out({.strategy = strategy, .ep = job().size() % 2 == 0 ? 2 : 1, .dtype = DType::bf16});
    recipe.step = {.microbatches = 2, .graph = dist::GraphMode::step};
    root += "+";
    Training unbroken(job(), mixture(), recipe);
    Checkpointer saver = saver_of(unbroken);
    train_to(3, unbroken);
    saver.save();
    train_to(6, unbroken);
    saver.wait();

    Training resumed(job(), mixture(), recipe);
    EXPECT_EQ(saver_of(resumed).resume().found->step(), 3);
    train_to(6, resumed);
    EXPECT_EQ(state_of(resumed), state_of(unbroken));
  }
}

TEST_F(Checkpoints, AnyLayoutReadsAndSavesAgainWhatAnotherWrote) {
  const int ranks = job().size();
  Training first(job(), mixture(), adamw);
  train_to(2, first);
  saver_of(first).save();
  const Weights expected = state_of(first);
  int64_t elements = 0;
  for (const auto& [name, values] : expected) elements += std::ssize(values);

  for (const dist::ShardOptions& layout : std::vector<dist::ShardOptions>{{.pp = ranks},
                                                                          {.strategy = dist::Strategy::no_shard},
                                                                          {.ep = ranks == 3 ? 1 : ranks},
                                                                          {.dp_replicate = ranks == 4 ? 2 : ranks},
                                                                          {.units = "mlp", .dtype = DType::bf16}}) {
    Training next(job(), mixture(), laid_out(layout));
    saver_of(next).resume();
    root += "+";
    saver_of(next).save();

    int64_t written = 0;
    for (const fs::path& path : fs::directory_iterator(root / "step-2")) {
      if (path.extension() != ".safetensors") continue;
      for (const safetensors::Reader file(path); const auto& [name, tensor] : file.tensors()) written += tensor.numel;
    }
    EXPECT_EQ(written, elements);
    Training lone(dist::alone(), mixture(), adamw);
    dist::Checkpoint(root / "step-2").load(*lone.model, dist::alone(), {lone.optimizer.get()});
    EXPECT_EQ(state_of(lone), expected);
  }
}

TEST_F(Checkpoints, CompactMomentsResumeExactlyAndAreReadByAnyLayoutAndEitherOptimizer) {
  const MakeModel tied = decoder("llama", R"("tie_word_embeddings": true)");
  const int stages = job().size() == 3 ? 3 : 2;
  // Just one copy of a replicated or tied weight is saved, so the others must have rounded as it did.
  for (const dist::ShardOptions& layout :
       std::vector<dist::ShardOptions>{{}, {.strategy = dist::Strategy::no_shard}, {.pp = stages}}) {
    Recipe recipe = laid_out(layout);
    recipe.adamw->compact = true;
    root += "+";
    Training unbroken(job(), tied, recipe);
    train_to(3, unbroken);
    saver_of(unbroken).save();
    for (const bool compact : {false, true}) {
      Training lone(dist::alone(), tied, {.adamw = nn::AdamWOptions{.compact = compact}});
      dist::Checkpoint(root / "step-3").load(*lone.model, dist::alone(), {lone.optimizer.get()});
      EXPECT_EQ(state_of(lone), state_of(unbroken));
    }

    Training resumed(job(), tied, recipe);
    saver_of(resumed).resume();
    train_to(6, unbroken);
    train_to(6, resumed);
    EXPECT_EQ(state_of(resumed), state_of(unbroken));
  }
}

TEST_F(Checkpoints, ATiedWeightStaysOneWithOneStateAcrossUnitsAndStages) {
  const MakeModel tied = decoder("llama", R"("tie_word_embeddings": true)");
  const int stages = job().size() == 3 ? 3 : 2;
  for (const dist::ShardOptions& layout : std::vector<dist::ShardOptions>{{.units = "*_*"}, {.pp = stages}}) {
    const Recipe recipe{.shard = layout, .sgd = {.lr = 0.1, .momentum = 0.9}};
    root += "+";
    Training first(job(), tied, recipe);
    Outcome outcome{.first = weights_of(*first.model)};
    for (int64_t step = 1; step <= 2; ++step) outcome.reports.push_back(first.train_on(tokens(step)));
    saver_of(first).save();

    Training resumed(job(), tied, recipe);
    saver_of(resumed).resume();
    for (int64_t step = 3; step <= 4; ++step) outcome.reports.push_back(resumed.train_on(tokens(step)));
    outcome.last = weights_of(*resumed.model);
    EXPECT_TRUE(matches(outcome, reference(tied, tokens, recipe)));

    const dist::checkpoint::SavedTensors saved = dist::checkpoint::read_index(root / "step-2").tensors;
    EXPECT_TRUE(saved.contains("model.embed_tokens.weight:momentum_buffer"));
    EXPECT_FALSE(saved.contains("lm_head.weight") || saved.contains("lm_head.weight:momentum_buffer"));
    const nn::Parameter embedding = resumed.model->parameters().front();
    const auto copies = job().share(dist::checkpoint::checksum(embedding.shard().master.bytes()));
    const std::vector<int> pipeline = resumed.layout->mesh().members({dist::Axis::stage});
    EXPECT_EQ(copies[pipeline.front()], copies[pipeline.back()]);
  }
}

TEST_F(Checkpoints, ASaveThatIsSlowerThanTheStepsHoldsItsOwnStep) {
  for (const dist::GraphMode mode : {dist::GraphMode::none, dist::GraphMode::step}) {
    Recipe recipe = adamw;
    recipe.step.graph = mode;
    root += "+";
    Training training(job(), decoder("llama"), recipe);
    Checkpointer saver = saver_of(training);
    train_to(3, training);
    const Weights expected = state_of(training);
    stall(Stream::named("checkpoint"), 300'000);
    saver.save();
    train_to(4, training);
    saver.save();
    train_to(6, training);
    saver.wait();

    dist::Checkpoint(root / "step-3").load(*training.model, job(), {training.optimizer.get()});
    EXPECT_EQ(state_of(training), expected);
  }
}

TEST_F(Checkpoints, ARankNeedsOnlyTheFilesThatHoldItsPart) {
  Training first(job(), decoder("llama"), adamw);
  train_to(1, first);
  saver_of(first).save();
  for (const std::string& name : {std::string("index.json"), fmt::format("rank-{}.safetensors", job().rank())})
    fs::copy(root / "step-1" / name, own / name);
  Training second(job(), decoder("llama"), adamw);
  dist::Checkpoint(own.path()).load(*second.model, job(), {second.optimizer.get()});
  EXPECT_EQ(state_of(second), state_of(first));
}

TEST_F(Checkpoints, ATensorOfSeveralBlocksIsCheckedInEveryOne) {
  const MakeModel wide = [] {
    auto model = std::make_unique<Scripted>();
    model->add_parameter("table", {5, dist::checkpoint::block_elements / 2}, nn::Init::normal(1));
    return model;
  };
  const Training whole(job(), wide, {.shard = {.strategy = dist::Strategy::no_shard, .seed = 1}});
  saver_of(whole).save();
  const Training sharded(job(), wide, {});
  const auto load = [&] { dist::Checkpoint(root / "step-0").load(*sharded.model, job()); };
  load();
  EXPECT_TRUE(weights_of(*sharded.model) == weights_of(*whole.model));
  for (const int64_t blocks_from_end : {0, 1, 2}) {
    const auto flip = [&] {
      flip_byte(root / "step-0/rank-0.safetensors", 1 + 4 * blocks_from_end * dist::checkpoint::block_elements);
    };
    on_one_rank(flip);
    EXPECT_TRUE(fails_with("table does not match its checksum", load));
    on_one_rank(flip);
  }
}

TEST_F(Checkpoints, TwoSaversTakeTurnsInOneFolder) {
  Training training(job(), decoder("llama"), adamw);
  std::array savers{saver_of(training), saver_of(training)};
  for (int64_t step = 1; step <= 3; ++step) {
    train_to(step, training);
    savers.at(step % 2).save();
  }
  savers[1].wait();
  EXPECT_EQ(names(), (std::set<std::string>{"step-1", "step-2", "step-3"}));
}

TEST_F(Checkpoints, DamageIsNamedNeverLoadedAndNeverCostsAGoodSave) {
  const std::string shard = fmt::format("rank-{}.safetensors", job().size() - 1);
  const std::vector<std::pair<std::string, std::function<void(const fs::path&)>>> damages{
      {shard, [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) - 4); }},
      {shard, [](const fs::path& file) { flip_byte(file, 1); }},
      {shard, [](const fs::path& file) { fs::remove(file); }},
      {"index.json", [](const fs::path& file) { flip_byte(file, 9); }},
      {"index.json", [](const fs::path& file) { fs::resize_file(file, 0); }},
      {"index.json", [](const fs::path& file) { fs::remove(file); }},
      {"notes.txt", [](const fs::path& file) { flip_byte(file, 1); }}};
  for (const auto& [name, damage] : damages) {
    root += "+";
    Training training(job(), decoder("llama"), adamw);
    Checkpointer saver = saver_of(training, {.files = {{"notes.txt", "some text"}}});
    train_to(1, training);
    saver.save();
    const Weights good = state_of(training);
    train_to(3, training);
    saver.save();
    saver.wait();
    on_one_rank([&] { damage(root / "step-3" / name); });

    Training resumed(job(), decoder("llama"), adamw);
    const Weights fresh = state_of(resumed);
    const auto load = [&] { dist::Checkpoint(root / "step-3").load(*resumed.model, job(), {resumed.optimizer.get()}); };
    EXPECT_TRUE(fails_with(name, load));
    EXPECT_EQ(state_of(resumed), fresh);
    Checkpointer next = saver_of(resumed, {.keep_last = 1});
    EXPECT_THAT(next.resume().damaged.at(root / "step-3"), HasSubstr(name));
    EXPECT_EQ(state_of(resumed), good);
    train_to(2, resumed);
    next.save();
    next.wait();
    EXPECT_EQ(names(), (std::set<std::string>{"step-2", "step-3.damaged"}));
  }
}

TEST_F(Checkpoints, AFullDiskOnOneRankFailsAllAndLeavesTheLastSave) {
  Training training(job(), decoder("llama"), adamw);
  Checkpointer saver = saver_of(training, {.keep_last = 1});
  train_to(1, training);
  saver.save();
  saver.wait();
  on_one_rank([&] {
    fs::create_directory(root / ".draft-2");
    fs::create_symlink("/dev/full", root / fmt::format(".draft-2/rank-{}.safetensors.partial", job().size() - 1));
  });
  train_to(2, training);
  saver.save();
  EXPECT_TRUE(fails_with("No space left on device", [&] { saver.wait(); }));
  job().share("");
  EXPECT_EQ(names(), std::set<std::string>{"step-1"});

  saver.save();
  saver.wait();
  EXPECT_EQ(names(), std::set<std::string>{"step-2"});
}

TEST_F(Checkpoints, KeepsTheLastAndTheBest) {
  Training training(job(), [] { return layers(1); }, adamw);
  Checkpointer saver = saver_of(training, {.keep_last = 2});
  for (int64_t step = 0; const std::optional<double> score : std::vector<std::optional<double>>{3, 1, NAN, 2, {}, {}}) {
    train_to(++step, training, points);
    saver.save(score);
  }
  saver.wait();
  EXPECT_EQ(names(), (std::set<std::string>{"step-2", "step-5", "step-6"}));
  saver.save(0.5, {{"why", "scored later"}});
  saver.wait();
  EXPECT_EQ(names(), (std::set<std::string>{"step-5", "step-6"}));
  EXPECT_EQ(dist::Checkpoint(root / "step-6").notes().at("why"), "scored later");
}

TEST_F(Checkpoints, RefusesAnotherModelAnotherOptimizerAndWritingBehindLaterWork) {
  Training saved(job(), two_layers, {});
  train_to(2, saved, points);
  saver_of(saved).save();
  const auto resuming = [&](const MakeModel& make_model, const Recipe& recipe) {
    return [=, this] { saver_of(Training(job(), make_model, recipe)).resume(); };
  };
  EXPECT_TRUE(fails_with("it lacks layers.2.linear.weight", resuming([] { return layers(3); }, {})));
  EXPECT_TRUE(fails_with("the model lacks layers.1.linear", resuming([] { return layers(1); }, {})));
  EXPECT_TRUE(fails_with("gain is [10] and not [12]", resuming([] { return layers(2, 12); }, {})));
  EXPECT_TRUE(fails_with("it lacks gain:exp_avg", resuming(two_layers, adamw)));

  Training other(job(), two_layers, adamw);
  train_to(1, other, points);
  Checkpointer saver = saver_of(other);
  EXPECT_TRUE(fails_with("which holds step 2 already", [&] { saver.save(); }));
  saver.resume(/*fresh_moments=*/true);
  EXPECT_EQ(weights_of(*other.model), weights_of(*saved.model));
  EXPECT_EQ(state_of(other).at("gain:exp_avg"), std::vector<float>(toy_width));
  EXPECT_EQ(other.optimizer->counters().steps, 2);
  EXPECT_EQ(other.optimizer->counters().updates, 0);

  other.model->parameters()[0].assign(Tensor::zeros({toy_width}));
  EXPECT_TRUE(fails_with("without the weights that were assigned since", [&] { saver.save(); }));
}

TEST(CheckpointIndex, RefusesWhatNoSaveWrites) {
  const std::string good = R"("format": 1, "step": 2, "optimizer": {"updates": 2, "skips_in_a_row": 0, "lr": 0.1},
      "notes": {}, "files": {}, "tensors": {"w": {"shape": [2, 3], "pieces": [
      {"file": "a", "begin": 0, "count": 4, "checksums": ["0"]}, {"file": "b", "begin": 4, "count": 2, "checksums": ["0"]}]}}})";
  const auto parsing = [&](const std::string& from, const std::string& to) {
    const std::string rest = std::string(good).replace(good.find(from), from.size(), to);
    return [rest] { dist::checkpoint::parse_index(dist::checkpoint::seal_of(rest) + rest); };
  };
  EXPECT_NO_THROW(parsing("", "")());
  EXPECT_TRUE(fails_with("reads only format 1", parsing(R"("format": 1)", R"("format": 2)")));
  EXPECT_TRUE(fails_with("impossible shape", parsing("[2, 3]", "[4294967296, 4294967296]")));
  EXPECT_TRUE(fails_with("hold 6 of its 2000000000000 elements", parsing("[2, 3]", "[2, 1000000000000]")));
  EXPECT_TRUE(fails_with("whole number", parsing("[2, 3]", "[2, 1e300]")));
  EXPECT_TRUE(fails_with("whole number", parsing(R"("step": 2)", R"("step": -2)")));
  EXPECT_TRUE(fails_with("do not fit together", parsing(R"("begin": 4)", R"("begin": 3)")));
  EXPECT_TRUE(fails_with("number of checksums", parsing(R"(["0"])", "[]")));
  EXPECT_TRUE(fails_with("not the name of a file", parsing(R"("a")", R"("../a")")));
  EXPECT_TRUE(fails_with("nested too deeply", parsing("[2, 3]", std::string(100'000, '['))));
  EXPECT_TRUE(fails_with("breaks the format", parsing(R"("notes": {})", R"("notes": 7)")));
}

}  // namespace
}  // namespace quern::testing
