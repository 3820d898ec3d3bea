// Samples that pack several documents, and padding.
#include <quern/nn/hf/weights.h>
#include <quern/nn/moe/balancer.h>
#include <quern/nn/moe/router.h>

#include "fixtures.h"
#include "numerics.h"

namespace quern::nn {
namespace {

using testing::close;

Tensor ids(const Shape& shape, uint64_t seed) { return testing::fixed_ids(shape, 0, 20, seed); }

Tensor part(const Tensor& x, int64_t sample, int64_t begin, int64_t end) {
  return slice(slice(x, 0, sample, sample + 1), 1, begin, end);
}

class Packing : public testing::StressedTest, public ::testing::WithParamInterface<const char*> {
 protected:
  static std::unique_ptr<Decoder> pretrained() {
    DecoderConfig config = testing::config_in(testing::fixture(GetParam()));
    config.balancing = Balancing::none;
    auto model = std::make_unique<Decoder>(config);
    initialize(*model);
    hf::load_weights(*model, testing::fixture(GetParam()));
    return model;
  }
};

TEST_P(Packing, GivesTheLossAndGradientsOfEachDocumentAlone) {
  const Tensor positions = Tensor::from_ints({0, 1, 2, 0, 0, 1, 2, 3, 4, 0, 1, 0, 1, 2, 3, -1, -1, -1}, {2, 9});
  const Batch batch{.inputs = ids({2, 9}, 1), .targets = ids({2, 9}, 2), .positions = positions};
  raw::fill(part(batch.targets, 1, 6, 9), -1);

  const auto apart = pretrained();
  double expected = 0;
  for (const auto& at : {std::array{0, 0, 3}, {0, 3, 4}, {0, 4, 9}, {1, 0, 2}, {1, 2, 6}}) {
    const Tensor loss = (*apart)({part(batch.inputs, at[0], at[1], at[2]), part(batch.targets, at[0], at[1], at[2])});
    backward(loss);
    expected += loss.item();
  }

  for (const bool recompute : {false, true}) {
    const auto packed = pretrained();
    for (ModuleBase* block : packed->blocks()) block->set_recompute(recompute);
    const Tensor loss = (*packed)(batch);
    backward(loss);
    EXPECT_NEAR(loss.item() / expected, 1, 1e-5);
    const Parameters references = apart->parameters();
    for (size_t i = 0; const Parameter& parameter : packed->parameters()) {
      const Parameter& reference = references[i++];
      if (!parameter.trainable()) continue;
      EXPECT_TRUE(close(parameter.full_gradient(), reference.full_gradient(), 1e-4)) << parameter.name();
    }
  }
}

TEST_P(Packing, RefusesPositionsOfAnotherShape) {
  EXPECT_TRUE(testing::fails_with("i32[2, 8]", [] { (*pretrained())({ids({2, 9}, 1), {}, ids({2, 8}, 1)}); }));
}

INSTANTIATE_TEST_SUITE_P(Family, Packing, ::testing::ValuesIn(testing::fixture_names),
                         [](const auto& test) { return test.param; });

using Padding = testing::StressedTest;

TEST_F(Padding, CountsInNoAuxiliaryLossAndNoLoad) {
  const Tensor x = testing::fixed_values({3, 6, 8}, 1);
  const Tensor positions = Tensor::from_ints({0, 1, 0, 1, 2, 3, 0, 1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1}, {3, 6});
  // The auxiliary loss, its gradient, and the largest load.
  const auto run = [&](const RouterOptions& options, bool padded) {
    Router router(5, 8, options);
    initialize(router);
    Balancer balancer(router);
    Pass pass;
    const PassScope scope(pass);
    if (padded) backward(sum(router(x, positions).weights) * 0);
    for (int64_t sample = 0; !padded && sample < 2; ++sample) {
      const MicrobatchScope microbatch(sample, 3);
      backward(sum(router(part(x, sample, 0, sample == 0 ? 6 : 2)).weights) * 0);
    }
    return Tensors{pass.auxiliary_loss, router.weight().full_gradient(),
                   balancer.finish_step(Tensor::from_ints({1}, {}))};
  };
  for (const RouterOptions& options :
       {RouterOptions{.balance_loss_coef = 0.3, .init = Init::normal(0.5)},
        {.scoring = Scoring::sigmoid, .balance_loss_coef = 0.3, .init = Init::normal(0.5)},
        {.z_loss_coef = 0.2, .init = Init::normal(0.5)}}) {
    const Tensors padded = run(options, true);
    const Tensors trimmed = run(options, false);
    for (size_t i = 0; i < padded.size(); ++i) EXPECT_TRUE(close(padded[i], trimmed[i], 1e-5)) << "result " << i;
  }
}

}  // namespace
}  // namespace quern::nn
