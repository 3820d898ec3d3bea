// The ways of calling a model that break a trainer whose sharding is bolted on.
#include <quern/core/profiler_range.h>
#include <quern/core/raw.h>

#include "models.h"
#include "numerics.h"

namespace quern::testing {
namespace {

using Fired = std::array<int, 4>;

void count_hooks(nn::ModuleBase& module, Fired& fired) {
  const auto count = [&](int point) { return [&fired, point](nn::Call& /*call*/) { ++fired.at(point); }; };
  module.add_hooks({count(0), count(1), count(2), count(3)});
}

/// Three times over, since fresh memory and a first walk without prefetch hide faults.
void expect_same_gradients(const MakeModel& model, const std::function<void(const Training&, int64_t step)>& passes) {
  for (const dist::Strategy strategy : all_strategies) {
    const Training sharded(job(), model, {.shard = {.strategy = strategy}, .stress = true});
    const Training whole(dist::alone(), model, {});
    for (int64_t step = 1; step <= 3; ++step) {
      passes(sharded, step);
      passes(whole, step);
      EXPECT_EQ(sharded.layout->gathered_units(), 0);
      EXPECT_TRUE(matches(gradients_of(*sharded.model), gradients_of(*whole.model))) << "step " << step;
      sharded.optimizer->step();
      whole.optimizer->step();
    }
  }
}

Tensor loss_of(const Training& training, int64_t step) {
  return (*training.model)(training.share_of(points(step))) / samples;
}

void one_pass(const Training& training, int64_t step) { backward(loss_of(training, step)); }

TEST(ShardedHooks, TheRootOwnsAWeightAndItsHooksFireOncePerCall) {
  const MakeModel model = two_layers;
  expect_same_gradients(model, one_pass);

  Training training(job(), model, {.step = {.microbatches = 2}});
  Fired fired{};
  count_hooks(*training.model, fired);
  for (int64_t step = 1; step <= 3; ++step) training.train_on(points(step));
  EXPECT_EQ(fired, (Fired{6, 6, 6, 6}));
}

TEST(ShardedHooks, FrozenUnitsAreReleasedAndLeftAlone) {
  for (const int64_t depth : {5, 15}) {
    const MakeModel model = [&] {
      auto made = layers(depth);
      nn::freeze(*made, "gain");
      for (int64_t i = 0; i < depth; ++i) {
        if (i != 1 && i != depth - 2) nn::freeze(*made, fmt::format("layers.{}.*", i));
      }
      return made;
    };
    const Recipe recipe{.sgd = {.lr = 0.1, .weight_decay = 0.1}};
    EXPECT_TRUE(matches(train(job(), model, points, recipe), reference(model, points, recipe)));

    Training training(job(), model, {.adamw = nn::AdamWOptions{}});
    Fired fired{};
    for (nn::ModuleBase* block : training.model->blocks()) count_hooks(*block, fired);
    nn::annotate_with_nvtx(*training.model);
    const Weights first = weights_of(*training.model);
    for (int64_t step = 1; step <= 3; ++step) training.train_on(points(step));

    const auto calls = static_cast<int>(3 * depth);
    EXPECT_EQ(fired, (Fired{calls, calls, calls, calls}));
    EXPECT_EQ(ProfilerRange::open_count(), 0);
    EXPECT_EQ(training.layout->peak_gathered_units(), 3);
    EXPECT_EQ(training.optimizer->parameters().size(), 4);
    const Weights last = weights_of(*training.model);
    for (const nn::Parameter& parameter : training.model->parameters()) {
      EXPECT_EQ(last.at(parameter.name()) != first.at(parameter.name()), parameter.trainable()) << parameter.name();
      EXPECT_EQ(static_cast<bool>(parameter.shard().gradient), parameter.trainable()) << parameter.name();
    }
  }
}

TEST(ShardedHooks, AWeightTiedAcrossUnitsStaysOneAfterLoading) {
  const Tensor loaded = random_values({37, 16}, 5, {.spread = 0.2F});
  const auto embedding_gradients = [&](const dist::World& world, const char* tied) {
    const Training training(world, decoder("llama", fmt::format(R"("tie_word_embeddings": {})", tied)),
                            {.shard = {.units = "*"}});
    nn::Parameters embeddings = training.optimizer->parameters();
    std::erase_if(embeddings, [&](const nn::Parameter& parameter) { return parameter.shape() != loaded.shape(); });
    for (const nn::Parameter& parameter : embeddings) parameter.assign(loaded);
    backward((*training.model)(training.share_of(tokens(1))));
    Tensors gradients;
    for (const nn::Parameter& parameter : embeddings) gradients.push_back(parameter.full_gradient());
    return gradients;
  };
  const Tensors tied = embedding_gradients(job(), "true");
  const Tensors apart = embedding_gradients(dist::alone(), "false");
  ASSERT_EQ(tied.size(), 1);
  EXPECT_TRUE(close(tied[0], apart.at(0) + apart.at(1), 1e-4));
}

class Fork final : public nn::Module {
 public:
  bool goes_left = true;

 private:
  Tensor forward(const Tensor& x) override { return goes_left ? left_(x) : right_(x); }

  Layer& left_ = add<Layer>("left");
  Layer& right_ = add<Layer>("right");
};

TEST(ShardedHooks, RanksMayTakeDifferentBranchesOfAUnit) {
  const MakeModel model = [] {
    auto made = std::make_unique<Scripted>();
    made->predict = std::ref(made->add<Fork>("forks.0"));
    return made;
  };
  expect_same_gradients(model, [](const Training& training, int64_t step) {
    const dist::World& world = training.layout->mesh().world();
    const nn::Batch batch = points(step);
    for (int rank = 0; rank < job().size(); ++rank) {
      if (world.size() > 1 && rank != world.rank()) continue;
      const int64_t rows = samples / job().size();
      const auto part = [&](const Tensor& x) {
        return raw::move_to(slice(x, 0, rank * rows, (rank + 1) * rows), world.device());
      };
      dynamic_cast<Fork&>(*training.model->blocks().front()).goes_left = (rank + step) % 2 == 0;
      backward((*training.model)({part(batch.inputs), part(batch.targets)}) / samples);
    }
  });
}

TEST(ShardedHooks, AUnitMayBeCalledTwiceOrNotAtAll) {
  const MakeModel model = [] {
    auto made = std::make_unique<Scripted>();
    made->predict = [row = made->add_list<Layer>("layers", 3)](const Tensor& x) { return row[0](row[1](row[0](x))); };
    return made;
  };
  expect_same_gradients(model, one_pass);
}

TEST(ShardedHooks, TwoForwardsMayComeBeforeTwoBackwards) {
  expect_same_gradients([] { return layers(3); },
                        [](const Training& training, int64_t step) {
                          const Tensor first = loss_of(training, step);
                          const Tensor second = loss_of(training, step + 10);
                          backward(first);
                          backward(second);
                        });
}

TEST(ShardedHooks, RecomputationChangesNothingAndGathersNoMore) {
  const MakeModel model = decoder("gpt2");
  EXPECT_TRUE(identical(train(job(), model, tokens, {.recompute = true}), train(job(), model, tokens, {})));

  Training training(job(), model, {.recompute = true});
  for (int64_t step = 1; step <= 2; ++step) training.train_on(tokens(step));
  const int64_t resting = memory_stats().used;
  {
    const Tensor loss = (*training.model)(training.share_of(tokens(3)));
    EXPECT_EQ(count_launches("all_gather", [&] { backward(loss); }), std::ssize(training.model->blocks()));
    training.optimizer->step();
  }
  EXPECT_EQ(memory_stats().used, resting);
}

TEST(ShardedHooks, AModelIsUsableAfterAHookThrows) {
  using Point = nn::Hooks::Hook nn::Hooks::*;
  for (const Point point :
       {&nn::Hooks::pre_forward, &nn::Hooks::post_forward, &nn::Hooks::pre_backward, &nn::Hooks::post_backward}) {
    expect_same_gradients([] { return layers(3); },
                          [&](const Training& training, int64_t step) {
                            nn::Hooks hooks;
                            hooks.*point = [](nn::Call& /*call*/) { fail("on purpose"); };
                            const nn::HookHandle handle =
                                training.model->find("layers.1.linear").front()->add_hooks(hooks);
                            EXPECT_TRUE(fails_with("on purpose", [&] { one_pass(training, step + 10); }));
                            EXPECT_EQ(training.layout->gathered_units(), 0);
                            handle.remove();
                            training.optimizer->zero_grad();
                            one_pass(training, step);
                          });
  }
}

}  // namespace
}  // namespace quern::testing
