#include <algorithm>

#include <nlohmann/json.hpp>

#include <quern/core/io/safetensors.h>
#include <quern/nn/hf/weights.h>
#include <quern/nn/optimizer.h>

#include "compare.h"
#include "fixtures.h"

namespace quern::nn {
namespace {

using nlohmann::json;
using testing::difference;

DecoderConfig without_balancing(DecoderConfig config) {
  config.balancing = Balancing::none;
  return config;
}

class MatchesTransformers : public ::testing::TestWithParam<const char*> {
 protected:
  MatchesTransformers() {
    initialize(model);
    hf::load_weights(model, folder);
  }

  void expect_same_steps(Optimizer& optimizer, const json& expected) {
    for (size_t step = 0; step < record["batches"].size(); ++step) {
      const Batch batch = testing::batch_of(record["batches"][step]);
      const auto scored = std::ranges::count_if(batch.targets.ints(), [](int32_t id) { return id >= 0; });
      const Tensor loss = model(batch) / static_cast<double>(scored);
      backward(loss);
      optimizer.step();
      EXPECT_NEAR(loss.item() / expected["losses"][step].get<double>(), 1, 1e-5) << "step " << step;
      EXPECT_NEAR(optimizer.report().grad_norm / expected["grad_norms"][step].get<double>(), 1, 1e-4)
          << "step " << step;
    }
  }

  /// Compares updates and not weights, which would be close even without training.
  void expect_same_updates(const std::string& file) {
    const safetensors::Reader start(folder / "model.safetensors");
    const safetensors::Reader end(folder / file);
    ASSERT_EQ(model.parameters().size(), end.tensors().size());
    for (const Parameter& parameter : model.parameters()) {
      const std::vector<float> before = start.at(parameter.name()).values();
      EXPECT_TRUE(testing::close(difference(parameter.full().values(), before),
                                 difference(end.at(parameter.name()).values(), before), 1e-4))
          << parameter.name();
    }
  }

  const std::filesystem::path folder = testing::fixture(GetParam());
  const json record = json::parse(MappedFile(folder / "training.json").text());
  Decoder model{without_balancing(testing::config_in(folder))};
};

TEST_P(MatchesTransformers, AfterThreeSgdSteps) {
  const json& run = record["sgd"];
  Sgd optimizer(model.parameters(), {.lr = run["lr"],
                                     .momentum = run["momentum"],
                                     .weight_decay = run["weight_decay"],
                                     .max_grad_norm = record["max_grad_norm"]});
  expect_same_steps(optimizer, run);
  expect_same_updates("sgd.safetensors");
}

TEST_P(MatchesTransformers, AfterThreeAdamWSteps) {
  const json& run = record["adamw"];
  AdamW optimizer(model.parameters(), {.lr = run["lr"],
                                       .beta1 = run["betas"][0],
                                       .beta2 = run["betas"][1],
                                       .eps = run["eps"],
                                       .weight_decay = run["weight_decay"],
                                       .max_grad_norm = record["max_grad_norm"]});
  expect_same_steps(optimizer, run);
  expect_same_updates("adamw.safetensors");
}

INSTANTIATE_TEST_SUITE_P(Family, MatchesTransformers, ::testing::ValuesIn(testing::fixture_names),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace quern::nn
