#include <sched.h>
#include <unistd.h>

#include <quern/core/process.h>
#include <quern/core/raw.h>
#include <quern/dist/collectives.h>
#include <quern/dist/comm/transport.h>

#include "models.h"

namespace quern::testing {
namespace {

/// 100 * rank + i.
Tensor numbered(int64_t count, int rank) { return cast(arange(count), DType::f32) + 100.0 * rank; }

class Collective : public ::testing::Test {
 protected:
  dist::Communicator& group = job().transport().everyone();
  int rank = group.rank();
  int size = group.size();
  double rank_sum = 100.0 * size * (size - 1) / 2;
};

TEST_F(Collective, AllGatherPutsThePartsInRankOrder) {
  const Tensor whole = Tensor::empty({size, 3}, DType::bf16);
  const Tensor own = raw::slice(whole, 0, rank, rank + 1);
  raw::fill(own, rank);
  group.all_gather(own, whole);
  EXPECT_TRUE(close(whole, expand(reshape(numbered(size, 0), {size, 1}), {size, 3}), 0));
}

TEST_F(Collective, ReduceScatterLeavesEachRankTheSumOfItsPart) {
  const Tensor whole = numbered(3L * size, rank);
  const Tensor own = raw::slice(whole, 0, 3L * rank, 3L * rank + 3);
  group.reduce_scatter(whole, own);
  EXPECT_TRUE(identical(own, (numbered(3, 0) + 3.0 * rank) * size + rank_sum));
}

TEST_F(Collective, AllReduceSumsOrTakesTheLargest) {
  const Tensor total = numbered(5, rank);
  const Tensor largest = numbered(5, rank);
  group.all_reduce(total);
  group.all_reduce(largest, dist::Reduction::max);
  EXPECT_TRUE(identical(total, numbered(5, 0) * size + rank_sum));
  EXPECT_TRUE(identical(largest, numbered(5, size - 1)));
}

TEST_F(Collective, AllToAllTransposesRanksAndParts) {
  EXPECT_TRUE(identical(group.all_to_all({numbered(size, rank)}).front(), numbered(size, 0) * 100 + rank));
}

TEST_F(Collective, IsReplayedByAGraph) {
  const Tensor x = numbered(2, rank);
  group.all_reduce(raw::clone(x));
  const Graph graph(default_device(), [&] { group.all_reduce(x); });
  graph.replay();
  graph.replay();
  EXPECT_TRUE(identical(x, (numbered(2, 0) * size + rank_sum) * size));
}

TEST_F(Collective, RefusesTensorsThatDoNotFit) {
  EXPECT_TRUE(fails_with("all_gather", [&] { group.all_gather(numbered(2, 0), numbered(2L * size + 1, 0)); }));
  EXPECT_TRUE(fails_with("f32 or i32", [&] { group.all_reduce(Tensor::zeros({2}, DType::bf16)); }));
  EXPECT_TRUE(fails_with("no rank", [&] { group.exchange({{numbered(1, 0), size}}, {}); }));
}

TEST_F(Collective, SharesTextsOfAnyLength) {
  for (const int shortest : {0, 26, 27, 28, 1000}) {
    const auto text_of = [&](int member) { return std::string(shortest + member, static_cast<char>('a' + member)); };
    const std::vector<std::string> texts = job().share(text_of(rank));
    for (int other = 0; other < size; ++other) EXPECT_EQ(texts.at(other), text_of(other));
  }
}

/// Centres the samples of all ranks, and lets each attend to all the others.
MakeModel across_samples(const dist::World& world) {
  return [&world] {
    auto model = std::make_unique<Scripted>();
    model->predict = [&world, row = model->add_list<Layer>("layers", 2)](const Tensor& x) {
      const Tensor h = row[0](x);
      const Tensor centred = h - dist::all_reduce(world, sum(h, 0)) / samples;
      const Tensor all = dist::all_gather(world, centred);
      return row[1](matmul(softmax(matmul(centred, transpose(all)) * 0.1), all));
    };
    return model;
  };
}

TEST(OwnCollectives, GiveTheGradientsOfOneRank) {
  const dist::World lone = dist::alone();
  const Outcome expected = reference(across_samples(lone), points);
  for (const dist::GraphMode graph : {dist::GraphMode::none, dist::GraphMode::step})
    EXPECT_TRUE(matches(train(job(), across_samples(job()), points, {.step = {.graph = graph}}), expected));
}

TEST(OwnCollectives, StayInStepWhenOneRankAddsAHook) {
  const Training training(job(), across_samples(job()), {.step = {}});
  const Training plain(job(), across_samples(job()), {.step = {}});
  for (int64_t step = 1; step <= 6; ++step) {
    if (step == 4 && job().rank() == 0) training.model->add_hooks({.pre_forward = [](nn::Call& /*call*/) {}});
    EXPECT_EQ(training.train_on(points(step)).loss, plain.train_on(points(step)).loss);
  }
}

using TwoRanks = OnTwoRanks;

TEST_F(TwoRanks, AreEachLeftAllTheirLaunchersCores) {
  const cpu_set_t launchers = allowed_cores(getppid());
  EXPECT_EQ(usable_cores(), CPU_COUNT(&launchers));
}

TEST(Mesh, KeepsExpertsInnermostAndStagesOutermost) {
  const dist::Mesh mesh(dist::modelled_world(13, 16, {}), {.pp = 2, .dp_replicate = 2, .ep = 2});
  EXPECT_EQ(mesh.members({dist::Axis::expert}), (std::vector{12, 13}));
  EXPECT_EQ(mesh.members({dist::Axis::expert_shard}), (std::vector{13, 15}));
  EXPECT_EQ(mesh.members({dist::Axis::replica}), (std::vector{9, 13}));
  EXPECT_EQ(mesh.members({dist::Axis::stage}), (std::vector{5, 13}));
  EXPECT_EQ(mesh.index(dist::Mesh::data_axes()), 5);
  EXPECT_TRUE(fails_with("must divide", [] { dist::Mesh(dist::modelled_world(0, 6, {}), {.pp = 4}); }));
}

}  // namespace
}  // namespace quern::testing
