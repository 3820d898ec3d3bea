#include <quern/autograd/random.h>
#include <quern/core/storage.h>
#include <quern/nn/layers.h>
#include <quern/nn/optimizer.h>

#include "numerics.h"

namespace quern::testing {
namespace {

using Floats = std::vector<float>;
using Names = std::vector<std::string>;

constexpr int64_t width = 6;
constexpr int64_t vocabulary = 23;

class Block final : public nn::Module {
 public:
  nn::Linear& up = add<nn::Linear>("mlp.up", width, width);

 private:
  Tensor forward(const Tensor& x) override { return dropout(tanh(up(x)), 0.25, x); }
};

class Tiny final : public nn::Module {
 public:
  explicit Tiny(bool tied = true)
      : head(tied ? add<nn::LanguageHead>("head", tokens)
                  : add<nn::LanguageHead>("head", vocabulary, width, nn::Init::normal(1))) {}

  nn::Embedding& tokens = add<nn::Embedding>("tokens", vocabulary, width);
  List<Block> layers = add_list<Block>("body.layers", 2);
  nn::LanguageHead& head;

 private:
  Tensor forward(const Tensor& ids) override {
    Tensor x = tokens(ids);
    for (Block& layer : layers) x = layer(x);
    return head(x, ids);
  }
};

Tensor ids() { return Tensor::from_ints({3, 1, 4, 1, 5, 9, 2, 6}, {2, 4}); }

Names names_of(const nn::Parameters& parameters) {
  Names names;
  for (const nn::Parameter& parameter : parameters) names.push_back(parameter.name());
  return names;
}

Names paths_of(const std::vector<nn::ModuleBase*>& modules) {
  Names paths;
  for (const nn::ModuleBase* module : modules) paths.push_back(module->path());
  return paths;
}

class Modules : public StressedTest {
  Pass pass_;
  PassScope scope_{pass_};
};

TEST_F(Modules, NamesArePathsFromTheRootAndGlobsFindTheOutermostMatches) {
  Tiny model(/*tied=*/false);
  EXPECT_EQ(names_of(model.parameters()),
            (Names{"tokens.weight", "body.layers.0.mlp.up.weight", "body.layers.0.mlp.up.bias",
                   "body.layers.1.mlp.up.weight", "body.layers.1.mlp.up.bias", "head.weight"}));
  EXPECT_EQ(paths_of(model.find("layers.*")), (Names{"body.layers.0", "body.layers.1"}));
  EXPECT_EQ(model.blocks(), model.find("layers.*"));
  EXPECT_EQ(paths_of(model.find("1.*.up")), Names{"body.layers.1.mlp.up"});
  EXPECT_TRUE(fails_with("no module below the root matches \"ayers.*\"", [&] { model.find("ayers.*"); }));
}

TEST_F(Modules, ATiedWeightIsOneParameterWhoseGradientIsTheSumOfBothUses) {
  Tiny tied;
  Tiny twin(/*tied=*/false);
  const auto [alias, shared] = tied.head.own_parameters().front();
  EXPECT_EQ(alias, "head.weight");
  EXPECT_EQ(shared, tied.tokens.weight());
  EXPECT_EQ(shared.name(), "tokens.weight");
  EXPECT_EQ(tied.parameters().size() + 1, twin.parameters().size());

  const nn::Parameter own_head = twin.parameters().back();
  for (Tiny* model : {&tied, &twin}) {
    nn::initialize(*model);
    model->head.parameters().front().assign(model->tokens.weight().full());
    set_seed(1);
    backward((*model)(ids()));
  }
  const Tensor both = twin.tokens.weight().full_gradient() + own_head.full_gradient();
  EXPECT_TRUE(close(shared.full_gradient(), both, f32_tolerance));
  nn::Sgd(tied.parameters(), {.lr = 0.5}).step();
  EXPECT_TRUE(close(shared.full(), own_head.full() - both * 0.5, f32_tolerance));
}

TEST_F(Modules, FrozenParametersHaveNoGradientMemoryAndAnAliasFreezesTheTiedWeight) {
  Tiny model;
  nn::freeze(model, "head.*");
  nn::freeze(model, "*.0.*.bias");
  EXPECT_THROW(nn::freeze(model, "haed.*"), InputError);
  nn::initialize(model);
  backward(model(ids()));
  nn::Parameters frozen;
  for (const nn::Parameter& parameter : model.parameters()) {
    if (!parameter.trainable()) frozen.push_back(parameter);
    EXPECT_EQ(static_cast<bool>(parameter.shard().gradient), parameter.trainable());
  }
  EXPECT_EQ(names_of(frozen), (Names{"tokens.weight", "body.layers.0.mlp.up.bias"}));
  EXPECT_TRUE(fails_with("tokens.weight is frozen", [&] { frozen[0].full_gradient(); }));
}

TEST_F(Modules, FirstValuesDependOnTheSeedAndTheNameButNotOnTheSplitOrPrecision) {
  Tiny whole;
  Tiny other_seed;
  nn::initialize(whole, {.seed = 5});
  nn::initialize(other_seed, {.seed = 6});
  const nn::Parameters reference = whole.parameters();
  EXPECT_NE(reference[0].full().values(), other_seed.parameters()[0].full().values());
  EXPECT_NE(reference[1].full().values(), reference[3].full().values());

  std::vector<Floats> joined(reference.size());
  for (int64_t index = 0; index < 3; ++index) {
    Tiny part;
    const nn::FlatParameters flat(part.parameters(), {.dtype = DType::bf16, .seed = 5}, {index, 3},
                                  std::make_shared<nn::Store>());
    for (size_t i = 0; const nn::Parameter& parameter : part.parameters()) {
      const nn::Shard& shard = parameter.shard();
      EXPECT_TRUE(identical(shard.compute, raw::cast(shard.master, DType::bf16)));
      std::ranges::copy(shard.master.values(), std::back_inserter(joined[i++]));
    }
  }
  for (size_t i = 0; i < joined.size(); ++i) EXPECT_EQ(joined[i], reference[i].full().values()) << i;
}

TEST_F(Modules, TheTapeHoldsAWeightByHandleSoItCanBeReleasedAndGatheredAgain) {
  nn::Linear layer(2, 1, {.bias = false, .init = nn::Init::constant(3)});
  const nn::FlatParameters flat(layer.parameters(), {}, {}, std::make_shared<nn::Store>());
  flat.bind_gradients(flat.kept_gradients());
  const Tensor x = variable(Tensor::zeros({2}));
  EXPECT_TRUE(fails_with("parameter weight is not gathered", [&] { layer(x); }));

  Tensor gathered = raw::clone(flat.kept_values());
  const std::weak_ptr memory = gathered.storage()->block();
  flat.bind_values(std::exchange(gathered, {}));
  const Tensor y = layer(x);
  flat.bind_values({});
  EXPECT_TRUE(memory.expired());
  flat.bind_values(raw::clone(flat.kept_values()));
  backward(y);
  EXPECT_EQ(gradient(x).values(), (Floats{3, 3}));
}

TEST_F(Modules, RecomputingBlocksOrTheWholeModelChangesNoBitWithDropout) {
  settings().deterministic = true;
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const auto train = [&](bool blocks, bool root) {
      Tiny model;
      for (Block& block : model.layers) block.set_recompute(blocks);
      model.set_recompute(root);
      nn::initialize(model, {.dtype = dtype});
      nn::Sgd optimizer(model.parameters());
      set_seed(1);
      for (int step = 0; step < 3; ++step) {
        const Tensor first = model(ids());
        const Tensor second = model(ids());
        backward(first);
        backward(second);
        optimizer.step();
      }
      Tensors weights;
      for (const nn::Parameter& parameter : model.parameters()) weights.push_back(reshape(parameter.full(), {-1}));
      return concat(weights);
    };
    const Tensor plain = train(false, false);
    EXPECT_TRUE(identical(train(true, false), plain));
    EXPECT_TRUE(identical(train(true, true), plain));
  }
}

TEST_F(Modules, EachCallDrawsItsOwnMaskAndEvaluationDrawsNone) {
  Tiny model;
  nn::initialize(model);
  EXPECT_NE(model(ids()).item(), model(ids()).item());
  const Evaluation evaluation;
  const Tensor loss = model(ids());
  EXPECT_TRUE(identical(model(ids()), loss));
  EXPECT_FALSE(wants_gradient(loss));
}

struct Pair {
  Tensor first;
  std::optional<Tensor> second;

  auto tensors() { return std::tie(first, second); }
};

class Typed final : public nn::ModuleOf<std::tuple<Tensor, int>(const Pair&, double, const Tensors&, int&)> {
  std::tuple<Tensor, int> forward(const Pair& pair, double scale, const Tensors& rest, int& calls) override {
    return {pair.first * pair.second.value() * scale + rest[1], ++calls};
  }
};

TEST_F(Modules, HooksSeeTheTensorsOfAnySignatureAsAList) {
  Typed module;
  module.set_recompute(true);
  module.add_hooks({.pre_forward = [](nn::Call& call) { std::swap(call.inputs.at(1), call.inputs.at(3)); }});
  const Tensor x = variable(Tensor::full({}, 2));
  int calls = 0;
  const auto [y, count] = module({x, Tensor::full({}, 3)}, 10, {Tensor(), Tensor::full({}, 5)}, calls);
  backward(y);
  EXPECT_EQ(y.item(), 103);
  EXPECT_EQ(gradient(x).item(), 50);
  EXPECT_EQ(count, 1);
  EXPECT_EQ(calls, 2);
}

TEST_F(Modules, StateStaysF32AndNoOptimizerTouchesIt) {
  nn::Linear layer(2, 2);
  const nn::Parameter count = layer.add_state("count", {1, 1}, nn::Init::constant(50'000));
  nn::initialize(layer, {.dtype = DType::bf16});
  raw::add_to(count, Tensor::full({}, 1));
  nn::AdamW(layer.parameters()).step();
  EXPECT_EQ(count.full().item(), 50'001);
}

}  // namespace
}  // namespace quern::testing
