// Routing and balancing against their formulas, in a model put together from Router and Experts and in the decoder.
#include <algorithm>
#include <cmath>
#include <numeric>

#include <quern/autograd/experts.h>
#include <quern/core/graph.h>
#include <quern/nn/hf/config.h>
#include <quern/nn/models/decoder.h>
#include <quern/nn/moe/balancer.h>
#include <quern/nn/moe/experts.h>
#include <quern/nn/moe/router.h>
#include <quern/nn/optimizer.h>

#include "numerics.h"

namespace quern::nn {
namespace {

using testing::close;
using testing::fails_with;
using testing::fixed_values;
using testing::identical;
using testing::is_zero;
using Floats = std::vector<float>;
using Moe = testing::StressedTest;

constexpr int64_t width = 8;

struct Layer final : Module {
  Layer(int64_t count, const RouterOptions& options)
      : router(add<Router>("router", count, width, options)),
        experts(add<Experts>("experts", count, width, 16, Init::normal(0.5))) {}

  Tensor forward(const Tensor& x) override {
    const auto [chosen, weights] = router(x);
    return experts(reshape(x, {-1, width}), chosen, weights);
  }

  Router& router;
  Experts& experts;
};

Tensor flag(int32_t value) { return Tensor::from_ints({value}, {}); }

/// After this, a token whose element e is 1, and the others 0, goes to expert e.
void route_by_position(const Router& router) {
  const Tensor positions = cast(arange(width), DType::f32);
  router.weight().assign(equal(unsqueeze(slice(positions, 0, 0, router.experts()), 1), positions));
}

Tensor tokens_for(const std::vector<int64_t>& counts) {
  Floats values;
  for (size_t expert = 0; expert < counts.size(); ++expert) {
    for (int64_t i = 0; i < counts[expert] * width; ++i) values.push_back(std::cmp_equal(i % width, expert) ? 1 : 0);
  }
  return Tensor::from(values, {1, std::ssize(values) / width, width});
}

/// The auxiliary loss that `work` adds.
Tensor logged_by(const std::function<void()>& work) {
  Pass pass;
  const PassScope scope(pass);
  work();
  return pass.auxiliary_loss;
}

// Auxiliary losses

struct Losses {
  double balance = 0;
  double z = 0;
};

/// In plain loops, from x[sequences, seq, width] and weight[experts, width].
Losses losses_by_formula(const Tensor& x, const std::vector<double>& weight, const RouterOptions& options) {
  const Floats values = x.values();
  const size_t experts = weight.size() / width;
  const auto sequences = static_cast<double>(x.size(0));
  const auto seq = static_cast<double>(x.size(1));
  Losses losses;
  for (auto token = values.begin(); token != values.end();) {
    std::vector<double> f(experts);
    std::vector<double> p(experts);
    for (int64_t position = 0; position < x.size(1); ++position, token += width) {
      std::vector<double> scores;
      double exponentials = 0;
      for (auto row = weight.begin(); row != weight.end(); row += width) {
        const double exponential = std::exp(std::inner_product(row, row + width, token, 0.0));
        exponentials += exponential;
        scores.push_back(options.scoring == Scoring::softmax ? exponential : exponential / (1 + exponential));
      }
      losses.z += std::pow(std::log(exponentials), 2) / seq / sequences;
      for (size_t e = 0; e < experts; ++e) {
        if (std::ranges::count_if(scores, [&](double other) { return other > scores[e]; }) < options.k) f[e] += 1 / seq;
        p[e] += scores[e] / std::reduce(scores.begin(), scores.end()) / seq;
      }
    }
    losses.balance += static_cast<double>(experts) * std::inner_product(f.begin(), f.end(), p.begin(), 0.0) / sequences;
  }
  return losses;
}

TEST_F(Moe, AuxiliaryLossesAndTheirGradientsFollowTheirFormulas) {
  const Tensor x = fixed_values({3, 7, width}, 1);
  for (const RouterOptions& options :
       {RouterOptions{.balance_loss_coef = 0.3, .init = Init::normal(0.5)},
        {.k = 3, .scoring = Scoring::sigmoid, .balance_loss_coef = 0.3, .init = Init::normal(0.5)},
        {.z_loss_coef = 0.2, .init = Init::normal(0.5)}}) {
    Layer layer(5, options);
    initialize(layer);
    const Tensor logged = logged_by([&] { backward(sum(layer(x)) * 0); });

    const Floats start = layer.router.weight().full().values();
    const auto formula = [&](size_t element, double shift) {
      std::vector<double> weight(start.begin(), start.end());
      weight[element] += shift;
      const auto [balance, z] = losses_by_formula(x, weight, options);
      return options.balance_loss_coef * balance + options.z_loss_coef * z;
    };
    Floats slopes;
    for (size_t i = 0; i < start.size(); ++i)
      slopes.push_back(static_cast<float>((formula(i, 1e-7) - formula(i, -1e-7)) / 2e-7));
    EXPECT_NEAR(logged.item() / formula(0, 0), 1, 1e-5);
    EXPECT_TRUE(close(layer.router.weight().full_gradient().values(), slopes, 1e-4));
    EXPECT_FALSE(logged_by([&] {
      const Evaluation evaluation;
      layer(x);
    }));
  }
}

DecoderConfig tiny_decoder() {
  return hf::parse_config(R"({"model_type": "qwen3_moe", "vocab_size": 20, "hidden_size": 8, "num_attention_heads": 1,
    "num_hidden_layers": 3, "mlp_only_layers": [1], "intermediate_size": 24, "moe_intermediate_size": 16,
    "num_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5, "initializer_range": 0.5})");
}

Batch token_batch(int64_t first, int64_t last) {
  const auto ids = [&](uint64_t seed) { return slice(testing::fixed_ids({4, 9}, 0, 20, seed), 0, first, last); };
  return {ids(1), ids(2)};
}

TEST_F(Moe, TheDecoderAveragesAuxiliaryLossesOverItsSparseLayers) {
  DecoderConfig config = tiny_decoder();
  config.z_loss_coef = 0.25;
  Decoder model(config);
  initialize(model);
  double expected = 0;
  for (ModuleBase* module : model.find("gate")) {
    module->add_hooks({.pre_forward = [&](Call& call) {
      const Floats weight = call.module.parameters().front().full().values();
      const auto [balance, z] = losses_by_formula(call.inputs[0], {weight.begin(), weight.end()}, {});
      expected += (0.5 * balance + 0.25 * z) / 2;
    }});
  }
  const Tensor logged = logged_by([&] { model(token_batch(0, 4)); });
  EXPECT_NEAR(logged.item() / expected, 1, 1e-5);
}

TEST_F(Moe, TheBalancingLossIsTheSameAtAnyMicrobatchSizeAndUnderRecomputation) {
  // The logged loss, and then each router's gradient.
  const auto run = [](int64_t size, bool recompute) {
    Decoder model(tiny_decoder());
    initialize(model);
    for (ModuleBase* block : model.blocks()) block->set_recompute(recompute);
    Tensors results{logged_by([&] {
      for (int64_t first = 0; first < 4; first += size) {
        const MicrobatchScope scope(first / size, 4 / size);
        backward(model(token_batch(first, first + size)) / 36);
      }
    })};
    for (ModuleBase* router : model.find("gate")) results.push_back(router->parameters().front().full_gradient());
    return results;
  };
  const Tensors whole = run(4, false);
  for (const int64_t size : {1, 2, 4}) {
    const Tensors plain = run(size, false);
    const Tensors recomputed = run(size, true);
    for (size_t i = 0; i < whole.size(); ++i) {
      EXPECT_TRUE(close(plain[i], whole[i], 1e-5)) << "result " << i << " at " << size;
      EXPECT_TRUE(identical(recomputed[i], plain[i])) << "result " << i << " at " << size;
    }
  }
}

// Counts and biases

const RouterOptions by_bias{.k = 1, .scoring = Scoring::sigmoid, .bias = true, .bias_update_rate = 0x1p-10};

Floats moves_of(const Router& router) { return (router.bias().full() / by_bias.bias_update_rate).values(); }

TEST_F(Moe, CountsAreExactInBf16AndLeaveOutEvaluationAndRecomputation) {
  Layer layer(2, by_bias);
  initialize(layer, {.dtype = DType::bf16});
  route_by_position(layer.router);
  Balancer balancer(layer);

  layer(tokens_for({49'996, 49'999}));
  layer.set_recompute(true);
  backward(sum(layer(tokens_for({5, 0}))));
  {
    const Evaluation evaluation;
    layer(tokens_for({0, 10}));
  }
  EXPECT_FLOAT_EQ(balancer.finish_step(flag(1)).item(), 50'001 / 50'000.F);
  EXPECT_EQ(moves_of(layer.router), (Floats{-1, 1}));
}

TEST_F(Moe, AStepThatIsNotAppliedMovesNoBiasAndLeavesNoCounts) {
  Layer layer(3, by_bias);
  initialize(layer);
  route_by_position(layer.router);
  Balancer balancer(layer);
  layer(tokens_for({90, 0, 0}));
  EXPECT_EQ(balancer.finish_step(flag(0)).item(), 3);
  EXPECT_EQ(moves_of(layer.router), (Floats{0, 0, 0}));
  layer(tokens_for({1, 2, 3}));
  EXPECT_EQ(balancer.finish_step(flag(1)).item(), 1.5);
  EXPECT_EQ(moves_of(layer.router), (Floats{1, 0, -1}));
}

TEST_F(Moe, CountsAreSummedOverProcessesAndOnlyRoutersThatTrainMove) {
  struct OtherStage : Store {
    void sum_over_processes(const Tensor& x) override {
      if (x.dtype() == DType::i32)
        raw::add_to(x, Tensor::from_ints({0, 3, 0, 0, 0, 4, 0, 0, 0, 0, 1, 0, 0, 1, 0}, {5, 3}));
    }
  };
  ModuleBase model;
  auto& here = model.add<Router>("here", 2, width, by_bias);
  auto& elsewhere = model.add<Router>("elsewhere", 3, width, by_bias);
  auto& unused = model.add<Router>("unused", 3, width, by_bias);
  auto& frozen = model.add<Router>("frozen", 2, width, by_bias);
  auto& held = model.add<Router>("held", 2, width, by_bias);
  freeze(model, "frozen.weight");
  freeze(model, "held.*bias");
  model.set_store(std::make_shared<OtherStage>());
  place_whole(model.parameters(), {}, model.store());
  route_by_position(here);
  Balancer balancer(model);
  here(tokens_for({2, 0}));
  EXPECT_EQ(balancer.finish_step(flag(1)).item(), 3);
  EXPECT_EQ(moves_of(here), (Floats{1, -1}));
  EXPECT_EQ(moves_of(elsewhere), (Floats{1, 1, -1}));
  EXPECT_EQ(moves_of(unused), (Floats{0, 0, 0}));
  EXPECT_EQ(moves_of(frozen), (Floats{0, 0}));
  EXPECT_EQ(moves_of(held), (Floats{0, 0}));
}

// Whole layers

TEST_F(Moe, AHookCanSendEveryTokenToOneExpertAndTheOthersGetExactlyZero) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    Layer layer(4, {.k = 1, .init = Init::normal(0.5)});
    initialize(layer, {.dtype = dtype});
    Balancer balancer(layer);
    const Tensor x = fixed_values({2, 40, width}, 1);
    backward(sum(layer(x)));  // leaves every gradient buffer dirty
    std::ranges::for_each(layer.parameters(), &Parameter::clear_gradient);
    balancer.finish_step(flag(1));

    layer.router.add_hooks({.post_forward = [](Call& call) {
      call.outputs = {Tensor::zeros({80, 1}, DType::i32), Tensor::full({80, 1}, 0.5)};
    }});
    const Tensor y = layer(x);
    backward(sum(y));
    const Parameters& first = layer.experts.parameters_of(0);
    const auto times = [](const Tensor& rows, const Tensor& matrix) {
      return matmul(rows, transpose(cast(matrix, DType::f32)));
    };
    const Tensor rows = reshape(x, {80, width});
    EXPECT_TRUE(close(y, times(silu(times(rows, first[0])) * times(rows, first[1]), first[2]) * 0.5,
                      testing::tolerance_of(dtype)));
    for (int64_t expert = 0; expert < 4; ++expert) {
      for (const Parameter& matrix : layer.experts.parameters_of(expert)) {
        EXPECT_EQ(is_zero(matrix.full_gradient()), expert > 0) << matrix.name();
      }
    }
    EXPECT_EQ(balancer.finish_step(flag(1)).item(), 4);
  }
}

TEST_F(Moe, ReplayingAGraphIsIdenticalToEagerSteps) {
  const auto train = [](bool by_graph) {
    Decoder model(hf::parse_config(R"({"model_type": "deepseek_v3", "vocab_size": 20, "hidden_size": 16,
      "num_hidden_layers": 1, "first_k_dense_replace": 0, "num_attention_heads": 2, "q_lora_rank": 8, "kv_lora_rank": 8,
      "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8, "moe_intermediate_size": 8, "n_routed_experts": 8,
      "n_group": 4, "topk_group": 2, "num_experts_per_tok": 2})"));
    EXPECT_TRUE(std::ranges::all_of(model.modules(), &ModuleBase::capturable));
    initialize(model);
    Sgd optimizer(model.parameters(), {.lr = 0.01});
    Balancer balancer(model);
    const Batch batch = token_batch(0, 4);
    const auto step = [&] {
      backward(model(batch));
      optimizer.step();
      balancer.finish_step(optimizer.applied());
    };
    step();
    std::optional<Graph> graph;
    if (by_graph) graph.emplace(default_device(), step);
    for (int i = 0; i < 3; ++i) graph ? graph->replay() : step();
    Tensors weights;
    for (const Parameter& parameter : model.parameters()) weights.push_back(reshape(parameter.full(), {-1}));
    EXPECT_FALSE(is_zero(model.find("gate").front()->parameters().back().full()));
    return concat(weights);
  };
  settings().deterministic = true;
  EXPECT_TRUE(identical(train(true), train(false)));
}

TEST_F(Moe, CostsCountOnlyTheChosenExperts) {
  Decoder model(tiny_decoder());
  constexpr double attention = 4 * 8 * 8;
  constexpr double sparse = attention + 4 * 8 + 2 * 3 * 8 * 16;
  constexpr double dense = attention + 3 * 8 * 24;
  EXPECT_EQ(model.links()[1].cost, sparse);
  EXPECT_EQ(model.links()[2].cost, dense);
  EXPECT_EQ(model.flops_per_token(10), 6 * (2 * sparse + dense + 20 * 8 + 3 * 8 * 10));
  const double trained = model.flops_per_token(10);
  nn::freeze(model, "lm_head.weight");
  EXPECT_EQ(trained - model.flops_per_token(10), 2 * 20 * 8);
}

TEST_F(Moe, OptionsThatCannotBeAreErrors) {
  EXPECT_TRUE(fails_with("cannot choose 5 of 4", [] { const Router router(4, width, {.k = 5}); }));
  EXPECT_TRUE(fails_with("of 3 equal groups", [] { const Router router(4, width, {.groups = 3}); }));
  EXPECT_TRUE(fails_with("no bias", [] { const Router router(4, width, {.bias_update_rate = 1}); }));
}

}  // namespace
}  // namespace quern::nn
