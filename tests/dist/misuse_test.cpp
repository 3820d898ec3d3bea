#include <quern/dist/checkpoint.h>
#include <quern/dist/collectives.h>
#include <quern/dist/comm/transport.h>

#include "misuse.h"
#include "models.h"

namespace quern::testing {
namespace {

/// Four layers, a link each.
class Links final : public nn::Chain {
 public:
  /// `names(i)` says whether link i names its layer.
  explicit Links(const std::function<bool(int)>& names) {
    const List<Layer> row = add_list<Layer>("layers", 4);
    for (int i = 0; i < 4; ++i) {
      const auto run = [=](const Tensor& x, const nn::Batch& batch) {
        const Tensor y = row[i](i == 0 ? batch.inputs : x);
        return i == 3 ? sum(pow(y - batch.targets, 2)) * 0.05 : y;
      };
      add_link({run, names(i) ? std::vector<ModuleBase*>{&row[i].get()} : std::vector<ModuleBase*>{}});
    }
  }

  Shape link_shape(const nn::Batch& batch) const override { return batch.inputs.shape(); }
};

nn::Batch rows(int64_t count, double value = 1) {
  return {Tensor::full({count, toy_width}, value), Tensor::full({count, toy_width}, value)};
}

using MisuseOfRanks = OnTwoRanks;

TEST_F(MisuseOfRanks, ThatDisagreeOnTheModelNamesTheDifference) {
  const auto shard = [](const MakeModel& make, const dist::ShardOptions& options = {}) {
    return [=] { dist::fully_shard(*make(), job(), options); };
  };
  const auto partly_frozen = [&] {
    auto model = layers(2);
    if (rank == 1) nn::freeze(*model, "gain");
    return model;
  };
  expect_refused({
      {"rank 0 has no more, where rank 1 has parameter layers.2.linear.weight",
       shard([&] { return layers(2 + rank); })},
      {"rank 0 has parameter gain[10], where rank 1 has parameter gain[11]",
       shard([&] { return layers(2, 10 + rank); })},
      {"where rank 1 has frozen parameter gain", shard(partly_frozen)},
      {"rank 0 has seed 0, where rank 1 has seed 1", shard(two_layers, {.seed = static_cast<uint64_t>(rank)})},
      {"rank 0 has pp 1, where rank 1 has pp 2", shard(two_layers, {.pp = 1 + rank})},
  });
}

TEST_F(MisuseOfRanks, ThatMakeDifferentCallsNamesThemAndLeavesTheModelUsable) {
  const Training training(job(), two_layers, {});
  dist::Step& step = *training.step;
  nn::Model& model = *training.model;
  expect_refused({
      {"rank 0 trains on 4 samples with microbatches = 1, where rank 1 trains on 5", [&] { step(rows(4 + rank)); }},
      {"rank 1 trains on 4 samples with microbatches = 2",
       [&] { dist::Step(model, *training.optimizer, {1 + rank})(rows(4)); }},
      {"rank 0 evaluates", [&] { rank == 0 ? step.evaluate(rows(4)).loss : step(rows(4)).loss(); }},
      {"rank 0 makes a Checkpointer, where rank 1 trains",
       [&] {
         rank == 0 ? dist::Checkpointer("unused", model, *training.optimizer, job()).wait() : void(step(rows(4)));
       }},
      {"rank 0 calls full() of gain, where rank 1 calls the root",
       [&] { rank == 0 ? model.parameters()[0].full() : model(rows(4)); }},
  });
  EXPECT_EQ(step(rows(4)).read().update.step, 1);
}

TEST_F(MisuseOfRanks, ThatDisagreeOnTheOptimizerNamesTheOption) {
  const Training training(job(), two_layers, {});
  const nn::Parameters all = training.model->parameters();
  expect_refused({
      {"rank 0 has lr 1, where rank 1 has lr 2", [&] { nn::AdamW(all, {.lr = 1.0 + rank}); }},
      {"rank 0 has eps 1, where rank 1 has eps 2", [&] { nn::AdamW(all, {.eps = 1.0 + rank}); }},
      {"rank 1 has warmup_steps 1", [&] { nn::Sgd(all, {.schedule = {.warmup_steps = rank}}); }},
      {"rank 1 keeps the bf16 moments", [&] { nn::AdamW(all, {.compact = rank == 1}); }},
      {"rank 0 optimizes gain, where rank 1 optimizes layers.0", [&] { nn::Sgd({all.at(rank)}); }},
      {"rank 0 sets lr to 0, where rank 1 sets lr to 1", [&] { training.optimizer->set_lr(rank); }},
  });
}

TEST_F(MisuseOfRanks, ThatActAloneNamesWhatEachDid) {
  const Training training(job(), two_layers, {});
  nn::Model& model = *training.model;
  nn::Optimizer& optimizer = *training.optimizer;
  const nn::Parameter gain = model.parameters()[0];
  const auto alone = [&](const std::string& call, const std::function<void()>& work) {
    return Refusal{"rank 0 " + call, [=, this, &optimizer] { rank == 0 ? work() : optimizer.step(); }};
  };
  const Tensor loss = model(rows(4));
  expect_refused({
      alone("runs the backward of the root", [&] { backward(loss); }),
      alone("discards its gradients, where rank 1 updates the weights", [&] { optimizer.zero_grad(); }),
      alone("assigns f32[10] to gain", [&] { gain.assign(Tensor::zeros({10})); }),
      alone("calls all_reduce of f32[]", [&] { dist::all_reduce(job(), Tensor::zeros({})).item(); }),
      alone("opens the channel own", [&] { job().transport().channel("own"); }),
      alone("shares a text", [&] { job().share("some"); }),
      alone("calls together", [&] { dist::together(job(), [] {}); }),
      alone("looks for a checkpoint", [&] { dist::use_newest_checkpoint("unused", job(), nullptr); }),
      alone("starts all_reduce at the root", [&] { training.layout->sum_over_processes(Tensor::zeros({})); }),
      alone("finishes its gradients", [&] { training.layout->finish_gradients(); }),
      {"rank 0 assigns gain the values with hash", [&] { gain.assign(Tensor::full({10}, rank)); }},
      {"inside dist::together", [&] { dist::together(job(), [&] { rank == 0 ? gain.full() : Tensor(); }); }},
      {"gain is sharded over another World", [&] { dist::Checkpointer("unused", model, optimizer, dist::alone()); }},
      {"rank 0 saves a checkpoint to b0, where rank 1 saves a checkpoint to b1",
       [&] {
         std::array<dist::Checkpointer, 2> both{{{"b0", model, optimizer, job()}, {"b1", model, optimizer, job()}}};
         both.at(rank).save();
       }},
      {"rank 0 saves to a0, where rank 1 saves to a1",
       [&] { dist::Checkpointer(fmt::format("a{}", rank), model, optimizer, job()); }},
      {"rank 1 calls all_gather of f32[2]", [&] { dist::all_gather(job(), Tensor::zeros({1 + rank})); }},
      {"microbatches = 1 and no overlap", [&] { dist::Step(model, optimizer, {.overlap = rank == 0})(rows(4)); }},
  });
  EXPECT_EQ((*training.step)(rows(4)).read().update.step, 1);
}

TEST_F(MisuseOfRanks, ThatMixUpTwoOfAKindNamesThem) {
  const std::array<Training, 2> twins{{{job(), two_layers, {}}, {job(), two_layers, {}}}};
  nn::Model& first = *twins[0].model;
  const Tensors losses{first(rows(4)), first(rows(4))};
  const Tensor x = variable(Tensor::zeros({}));
  const Tensors sums{dist::all_reduce(job(), x), dist::all_reduce(job(), x)};
  nn::Sgd second(first.parameters());
  expect_refused({
      {"for microbatch 0 of 1 in sharded model", [&] { (*twins.at(rank).model)(rows(4)); }},
      {"updates the weights in sharded model", [&] { twins.at(rank).optimizer->step(); }},
      {"rank 1 updates the weights with optimizer 2", [&] { (rank == 0 ? *twins[0].optimizer : second).step(); }},
      {"rank 1 runs the backward of the root for forward 2", [&] { backward(losses.at(rank)); }},
      {"runs the backward of all_reduce of f32[] at the root, number", [&] { backward(sums.at(rank)); }},
  });
}

TEST(Misuse, OfACollectiveInAPipelineIsRefused) {
  const dist::World world = dist::modelled_world(0, 2, {});
  const Training training(world, [] { return std::make_unique<Links>([](int) { return true; }); },
                          {.shard = {.pp = 2}});
  training.model->add_hooks({.pre_forward = [&](nn::Call& call) { dist::all_reduce(world, call.inputs[0]); }});
  EXPECT_TRUE(
      fails_with("calls all_reduce of f32[4, 10] at the root inside a pipeline", [&] { (*training.step)(rows(4)); }));
}

TEST_F(MisuseOfRanks, ThatSumInDifferentModulesNamesTheModule) {
  const Training training(job(), two_layers, {.shard = {.strategy = dist::Strategy::no_shard}});
  const auto sum_input = [](nn::Call& call) { dist::all_reduce(job(), call.inputs[0]); };
  training.model->blocks()[rank]->add_hooks({.pre_forward = sum_input});
  EXPECT_TRUE(fails_with("rank 0 calls all_reduce of f32[4, 10] in module layers.0, where rank 1 calls layers.1",
                         [&] { (*training.step)(rows(4)); }));
}

TEST_F(MisuseOfRanks, ThatCallUnitsInAnotherOrderIsNoSilentlyWrongGradient) {
  const MakeModel model = [&] {
    auto made = std::make_unique<Scripted>();
    made->predict = [&, row = made->add_list<Layer>("layers", 2)](const Tensor& x) {
      return row[1 - rank](row[rank](x));
    };
    return made;
  };
  const char* message = "rank 0 calls layers.0, where rank 1 calls layers.1";
  expect_refused({
      {message, [&] { (*Training(job(), model, {}).step)(rows(4)); }},
      {message, [&] { (*Training(job(), model, {}).model)(rows(4)); }},
  });
}

TEST_F(MisuseOfRanks, InAPipelineSaysWhatIsWrong) {
  const MakeModel model = [] { return std::make_unique<Links>([](int) { return true; }); };
  const Training training(job(), model, {.shard = {.pp = 2}});
  (*training.step)(rows(4));
  const nn::Batch own_width{Tensor::zeros({4, 1 + rank}), Tensor::zeros({4})};
  expect_refused({
      {"can be called only by a dist::Step", [&] { (*training.model)(rows(4)); }},
      {"rank 0 gives the model f32[4, 1], where rank 1 gives the model f32[4, 2]",
       [&] { (*training.step)(own_width); }},
      {"rank 0 gives its stage of the pipeline the targets", [&] { (*training.step)(rows(4, rank)); }},
      {"rank 0 gives its stage of the pipeline the inputs",
       [&] { training.step->evaluate({rows(4, rank).inputs, rows(4).targets}); }},
      {"a link of a pipeline must name every module", [&] { sum(training.model->parameters()[rank == 0 ? 7 : 0]); }},
  });
}

TEST_F(MisuseOfRanks, ALinkThatDoesNotNameItsBlockStillTrainsIt) {
  const MakeModel model = [] { return std::make_unique<Links>([](int link) { return link != 1; }); };
  EXPECT_TRUE(matches(train(job(), model, points, {.shard = {.pp = 2}, .step = {2}}), reference(model, points)));
}

TEST_F(MisuseOfRanks, ThatWouldEachTrainACopyIsRefused) {
  const auto model = two_layers();
  nn::initialize(*model);
  nn::Sgd optimizer(model->parameters());
  EXPECT_TRUE(fails_with("each of 2 ranks would train a model of its own", [&] { dist::Step(*model, optimizer); }));
}

TEST_F(MisuseOfRanks, OfACheckpointerSaysWhatIsWrong) {
  Training own(dist::alone(), two_layers, {});
  dist::Checkpointer outliving("unused", *own.model, *own.optimizer, dist::alone());
  EXPECT_TRUE(fails_with("each rank has a model of its own",
                         [&] { dist::Checkpointer("unused", *own.model, *own.optimizer, job()); }));
  own.optimizer.reset();
  expect_refused(
      {{"has been destroyed", [&] { outliving.save(); }}, {"has been destroyed", [&] { outliving.resume(); }}});
}

TEST(Misuse, OfGradientsInAHookIsRefused) {
  const auto in_hook = [](const dist::World& world, const std::function<void(const Training&)>& work) {
    const Training training(world, two_layers, {.step = {}});
    training.model->blocks()[1]->add_hooks({.post_backward = [&](nn::Call& /*call*/) { work(training); }});
    for (int step = 0; step < 2; ++step) (*training.step)(rows(4));
  };
  const auto read = [](const Training& training) { training.model->parameters()[0].full_gradient(); };
  expect_refused({
      {"the gradient of gain is not reduced", [&] { in_hook(dist::modelled_world(0, 2, {}), read); }},
      {"cannot read the gradient of gain between the pieces", [&] { in_hook(dist::alone(), read); }},
      {"cannot assign to gain between the pieces",
       [&] {
         in_hook(dist::alone(),
                 [](const Training& training) { training.model->parameters()[0].assign(Tensor::zeros({10})); });
       }},
      {"cannot add hooks to the root between the pieces",
       [&] { in_hook(dist::alone(), [](const Training& training) { training.model->add_hooks({}).remove(); }); }},
      {"step cannot be called from a module or a hook",
       [&] { in_hook(dist::alone(), [](const Training& training) { training.optimizer->step(); }); }},
      {"zero_grad cannot be called",
       [&] { in_hook(dist::alone(), [](const Training& training) { training.optimizer->zero_grad(); }); }},
  });
}

TEST(Misuse, OfTheRootsHooksInAPipelineIsRefused) {
  const Training training(dist::modelled_world(0, 2, {}), decoder("llama"), {.shard = {.pp = 2}});
  training.model->add_hooks({.post_forward = [](nn::Call& call) { call.outputs[0] = call.outputs[0] * 2; }});
  EXPECT_TRUE(fails_with("in a pipeline it fires for each chunk", [&] { training.train_on(tokens(1)); }));
}

TEST(Misuse, OfAStepSaysWhatIsWrong) {
  const Training training(job(), two_layers, {});
  const Training other(dist::alone(), two_layers, {});
  nn::Model& model = *training.model;
  const auto read_in_a_graph = [] {
    const Training reading(dist::alone(), two_layers, {.step = {}});
    const auto read = [](nn::Call& call) { call.outputs[0].values(); };
    reading.model->blocks()[1]->add_hooks({.post_forward = read, .capturable = true});
    for (int step = 0; step < 2; ++step) (*reading.step)(rows(4));
  };
  const auto outlive = [](bool the_model) {
    Training doomed(dist::alone(), two_layers, {});
    the_model ? doomed.model.reset() : doomed.optimizer.reset();
    (*doomed.step)(rows(4));
  };
  const auto go_back_after_a_replay = [] {
    const Training replayed(dist::alone(), two_layers, {.step = {}});
    for (int step = 0; step < 2; ++step) (*replayed.step)(rows(4));
    const Tensor loss = (*replayed.model)(rows(4));
    (*replayed.step)(rows(4));
    backward(loss);
  };
  expect_refused({
      {"gain and the rest have had no backward since their last update",
       [&] {
         training.train_on(points(1));
         training.optimizer->step();
       }},
      {"was overwritten after the forward pass", go_back_after_a_replay},
      {"the batch's f32[4, 10] wants a gradient",
       [&] { (*training.step)({variable(rows(4).inputs), rows(4).targets}); }},
      {"the model of a Step has been destroyed", [&] { outlive(true); }},
      {"the optimizer of a Step has been destroyed", [&] { outlive(false); }},
      {"already has memory", [&] { dist::fully_shard(model, job()); }},
      {"no module below the root matches \"blocks.*\"", [] { dist::fully_shard(*layers(2), job(), {"blocks.*"}); }},
      {"the model has no memory yet", [&] { dist::Step(*layers(2), *training.optimizer); }},
      {"the optimizer has gain of another model", [&] { dist::Step(model, *other.optimizer); }},
      {"only one of gain and gain is of a sharded model",
       [&] { nn::Sgd({model.parameters()[0], other.model->parameters()[0]}); }},
      {"cannot be 0 microbatches", [&] { dist::Step(model, *training.optimizer, {0}); }},
      {"4 samples cannot make 5 microbatches", [&] { dist::Step(model, *training.optimizer, {5})(rows(4)); }},
      {"the targets, an absent tensor, must hold the same samples", [&] { (*training.step)({rows(4).inputs}); }},
      {"captured (in module layers.1). The step ran eagerly, so a module or hook may be wrongly", read_in_a_graph},
  });
}

}  // namespace
}  // namespace quern::testing
