// Attention over packed documents, against each document alone. In bf16 on a GPU, the cases reach cuDNN's segments,
// the kernels for a surplus of short documents, and the bias that deterministic mode uses.
#include <algorithm>
#include <numeric>

#include <quern/autograd/random.h>
#include <quern/autograd/tape.h>
#include <quern/core/graph.h>
#include <quern/core/trace.h>

#include "op_case.h"

namespace quern::testing {
namespace {

/// Each sample's documents, in order. What is left of the sample is padding.
using Lengths = std::vector<std::vector<int32_t>>;

constexpr int32_t seq = 331;

struct Packing {
  const char* name;
  Lengths lengths;
};

std::vector<int32_t> repeated(const std::vector<int32_t>& pattern, int times, const std::vector<int32_t>& then) {
  std::vector<int32_t> all;
  for (int i = 0; i < times; ++i) all.append_range(pattern);
  all.append_range(then);
  return all;
}

const std::vector<Packing>& packings() {
  static const std::vector<Packing> all{
      {"odd", {{67, 131, 133}, {129, 5, 63}}},
      {"whole_and_empty", {{seq}, {}}},
      {"single_tokens", {{1, 1, 200, 1, 127, 1}, {1, 328, 1}}},
      {"every_segment_taken", {repeated({20}, 15, {31}), repeated({21}, 15, {16})}},
      {"one_too_many", {repeated({20}, 15, {31}), repeated({21}, 15, {15})}},
      {"many_among_long", {repeated({1, 2}, 20, {129, 128, 7}), {3, 140, 1, 1, 150, 30}}},
  };
  return all;
}

Tensor positions_of(const Lengths& lengths, int64_t length = seq) {
  std::vector<int32_t> positions(lengths.size() * length, -1);
  for (size_t sample = 0; sample < lengths.size(); ++sample) {
    int32_t* next = &positions[sample * length];
    for (const int32_t count : lengths[sample]) {
      std::iota(next, next + count, 0);
      next += count;
    }
  }
  return Tensor::from_ints(positions, {std::ssize(lengths), length});
}

/// `attend` gets the inputs of one document at a time, and the padding as one more.
Tensor one_by_one(const Tensors& inputs, const Lengths& lengths, const Op& attend) {
  Tensors samples;
  for (int64_t sample = 0; sample < std::ssize(lengths); ++sample) {
    Tensors documents;
    for (int64_t i = 0, begin = 0; begin < inputs[0].size(1); ++i) {
      const int64_t end = i < std::ssize(lengths[sample]) ? begin + lengths[sample][i] : inputs[0].size(1);
      Tensors parts;
      for (const Tensor& x : inputs) parts.push_back(slice(slice(x, 0, sample, sample + 1), 1, begin, end));
      documents.push_back(attend(parts));
      begin = end;
    }
    samples.push_back(concat(documents, 1));
  }
  return concat(samples);
}

std::vector<OpCase> small_cases() {
  static const Lengths lengths{{3, 1, 5}, {1, 6}};
  const std::vector<Input> qkv{{{2, 9, 4, 3}}, {{2, 9, 2, 3}}, {{2, 9, 2, 5}}};
  const auto with = [](auto kernel, double dropout) {
    return [=](const Tensors& t) {
      return kernel(t[0], t[1], t[2], {.dropout = dropout, .positions = positions_of(lengths, 9)});
    };
  };
  const auto apart = [](const Tensors& t) {
    return one_by_one(t, lengths, [](const Tensors& x) { return attention(x[0], x[1], x[2]); });
  };
  const auto turn = [](const Tensors& t, const Tensor& table) {
    return rope(t[0], table, {.query_heads = 2, .key_heads = 1, .query_norm = t[1], .key_norm = t[2]});
  };
  const auto turn_each = [=](const Tensors& t) {
    const Tensors x = split(t[0], 0, {1, 1});
    const Tensors tables = split(fixed_values({2, 5, 6}, 50), 0, {1, 1});
    return concat({turn({x[0], t[1], t[2]}, squeeze(tables[0], 0)), turn({x[1], t[1], t[2]}, squeeze(tables[1], 0))});
  };
  return {
      {"fused", qkv, with(attention, 0), apart},
      {"composed", qkv, with(composed_attention, 0), apart},
      {"dropout", qkv, with(attention, 0.25), with(composed_attention, 0.25)},
      {"rope_by_token",
       {{{2, 5, 4, 6}}, {{6}}, {{6}}},
       [=](const Tensors& t) { return turn(t, fixed_values({2, 5, 6}, 50)); },
       turn_each},
  };
}

INSTANTIATE_TEST_SUITE_P(Documents, OpTest, ::testing::ValuesIn(small_cases()), OpTest::name);

struct Heads {
  const char* name;
  int64_t count;
  int64_t key_heads;
  int64_t dim;
  int64_t value_dim;
  bool packed;  ///< q, k and v are one tensor
};

constexpr std::array all_heads{
    Heads{"apart_64", 2, 2, 64, 64, false},         Heads{"packed_64", 3, 3, 64, 64, true},
    Heads{"grouped_apart_32", 6, 2, 32, 32, false}, Heads{"grouped_packed_128", 4, 2, 128, 128, true},
    Heads{"one_key_head_24", 2, 1, 24, 24, true},   Heads{"latent_192_128", 2, 2, 192, 128, false},
    Heads{"packed_128", 2, 2, 128, 128, true},      Heads{"grouped_packed_256", 2, 1, 256, 256, true},
    Heads{"padded_20", 2, 1, 20, 20, true}};

std::ostream& operator<<(std::ostream& out, const Heads& heads) { return out << heads.name; }

class PackedDocuments : public StressedTest, public ::testing::WithParamInterface<std::tuple<Heads, bool>> {
 protected:
  void SetUp() override {
    StressedTest::SetUp();
    settings().deterministic = std::get<bool>(GetParam());
    if (settings().deterministic && !on_gpu()) GTEST_SKIP() << "the CPU has only one mode";
  }

  /// q, k, v and dy.
  Tensors operands(uint64_t seed) const {
    const Shape q{2, seq, heads.count, heads.dim};
    const Shape k = q.with(2, heads.key_heads);
    return {fixed_values(q, seed, dtype), fixed_values(k, seed + 1, dtype),
            fixed_values(k.with(3, heads.value_dim), seed + 2, dtype),
            fixed_values(q.with(3, heads.value_dim), seed + 3, dtype)};
  }

  /// y, dq, dk and dv.
  static Tensors differentiate(const Op& op, const Tensors& x) {
    const Tensors leaves{variable(x[0]), variable(x[1]), variable(x[2])};
    const Tensor y = op(leaves);
    backward({y}, {x[3]});
    return {detach(y), gradient(leaves[0]), gradient(leaves[1]), gradient(leaves[2])};
  }

  Op fused(const AttentionOptions& options) const {
    return [this, options](const Tensors& x) {
      return heads.packed ? packed_attention(concat(x, 2), heads.key_heads, options)
                          : attention(x[0], x[1], x[2], options);
    };
  }

  static Op composed(const AttentionOptions& options) {
    return [options](const Tensors& x) { return composed_attention(x[0], x[1], x[2], options); };
  }

  /// In f32 on the CPU, whose kernel sees no positions.
  static Tensors expected_for(Tensors x, const Lengths& lengths) {
    for (Tensor& operand : x) operand = raw::cast(raw::move_to(operand, Device::cpu), DType::f32);
    const Override calm(settings().stress, false);
    const Op alone = [](const Tensors& t) { return attention(t[0], t[1], t[2]); };
    return differentiate([&](const Tensors& t) { return one_by_one(t, lengths, alone); }, x);
  }

  void expect_agreement(const Tensors& actual, const Tensors& expected, const std::string& what) const {
    for (size_t i = 0; const char* name : {"y", "dq", "dk", "dv"}) {
      EXPECT_TRUE(close(actual[i], expected[i], op_tolerance(dtype))) << name << ", " << what;
      ++i;
    }
  }

  const Heads heads = std::get<Heads>(GetParam());
  const DType dtype = on_gpu() ? DType::bf16 : DType::f32;
};

TEST_P(PackedDocuments, NeedNoMaskWhereEachFillsItsSample) {
  const Tensors x = operands(1);
  const Trace trace;
  expect_agreement(differentiate(fused({}), x), expected_for(x, {{seq}, {seq}}), "without positions");
  EXPECT_EQ(std::ranges::count(trace.events(), std::string_view("softmax"), &TraceEvent::name), 0) << "it was composed";
}

TEST_P(PackedDocuments, AttendAsEachDoesAloneEagerlyAndInOneGraph) {
  const Tensors x = operands(1);
  const Tensor positions = positions_of(packings().front().lengths);
  const Op op = fused({.positions = positions});
  differentiate(op, x);
  Tensors replayed;
  const Graph graph(default_device(), [&] { replayed = differentiate(op, x); });

  for (const auto& [name, lengths] : packings()) {
    raw::copy(positions_of(lengths), positions);
    const Tensors expected = expected_for(x, lengths);
    const Tensors eager = differentiate(op, x);
    expect_agreement(eager, expected, fmt::format("{}, fused", name));
    graph.replay();
    expect_agreement(replayed, expected, fmt::format("{}, replayed", name));
    if (heads.dim <= 32) {
      expect_agreement(differentiate(composed({.positions = positions}), x), expected,
                       fmt::format("{}, composed", name));
    }
    for (size_t i = 0; settings().deterministic && i < eager.size(); ++i) {
      EXPECT_TRUE(identical(replayed[i], eager[i])) << name << ", result " << i;
    }
  }
}

TEST_P(PackedDocuments, ChangeNothingInTheOnesThatFollow) {
  constexpr int32_t first = 70;
  for (const Lengths& lengths : {Lengths(2, {first, seq - first}), Lengths(2, repeated({2}, first / 2, {30, 200}))}) {
    const AttentionOptions options{.positions = positions_of(lengths)};
    for (const Op& op : {fused(options), composed(options)}) {
      const Tensors x = operands(1);
      raw::fill(raw::slice(x[3], 1, 0, first), 0);
      const Tensor before = detach(op({x[0], x[1], x[2]}));
      const Tensors others = operands(11);
      for (int i = 0; i < 3; ++i) raw::copy(raw::slice(others[i], 1, 0, first), raw::slice(x[i], 1, 0, first));
      const Tensors after = differentiate(op, x);

      EXPECT_TRUE(identical(raw::slice(after[0], 1, first, seq), raw::slice(before, 1, first, seq)));
      EXPECT_FALSE(close(after[0], before, 0.1));
      for (int i = 1; i < 4; ++i) EXPECT_EQ(sum(abs(raw::slice(after[i], 1, 0, first))).item(), 0) << "gradient " << i;
    }
  }
}

// cuDNN draws its own mask. But y is linear in v, so y . dy equals v . dv if backward draws the mask that forward did.
TEST_P(PackedDocuments, DropTheSameScoresInBothDirections) {
  for (const Packing& packing : {packings().front(), packings().back()}) {
    Tensors x = operands(1);
    const Tensor positions = positions_of(packing.lengths);
    const Op op = fused({.dropout = 0.5, .positions = positions});
    set_seed(1);
    x[3] = detach(op({x[0], x[1], x[2]}));
    set_seed(1);
    const Tensors found = differentiate(op, x);
    const auto dot = [](const Tensor& a, const Tensor& b) { return sum(cast(a, DType::f32) * b).item(); };
    EXPECT_NEAR(dot(x[2], found[3]) / dot(found[0], x[3]), 1, op_tolerance(dtype)) << packing.name;
    EXPECT_FALSE(close(found[0], fused({.positions = positions})({x[0], x[1], x[2]}), 0.3)) << packing.name;
  }
}

using LongDocuments = StressedTest;

/// On Hopper this much work goes to a backward of our own, which deterministic mode leaves to cuDNN.
TEST_F(LongDocuments, HaveTheSameGradientsInBothModesWithGroupedHeads) {
  if (!on_gpu()) GTEST_SKIP() << "needs --device=cuda";
  constexpr int64_t length = 4300;
  const Tensor positions = positions_of({{3, 4200, 90}, {700, 1, 129, 2500, 64, 64}}, length);
  for (const int64_t dim : {64, 128}) {
    const auto gradient_when = [&](bool deterministic) {
      const Override mode(settings().deterministic, deterministic);
      const Tensor qkv = variable(fixed_values({2, length, 12, dim}, 1, DType::bf16));
      const Tensor y = packed_attention(qkv, 3, {.positions = positions});
      backward({y}, {fixed_values(y.shape(), 2, DType::bf16)});
      return gradient(qkv);
    };
    EXPECT_TRUE(close(gradient_when(false), gradient_when(true), op_tolerance(DType::bf16))) << dim;
  }
}

INSTANTIATE_TEST_SUITE_P(Heads, PackedDocuments, ::testing::Combine(::testing::ValuesIn(all_heads), ::testing::Bool()),
                         [](const auto& test) {
                           return fmt::format("{}{}", std::get<Heads>(test.param).name,
                                              std::get<bool>(test.param) ? "_deterministic" : "");
                         });

TEST(DocumentPositions, AreRefusedUnlessTheyFit) {
  const Tensor x = fixed_values({2, 9, 1, 4}, 1);
  EXPECT_TRUE(fails_with("i32[2, 8]", [&] { attention(x, x, x, {.positions = positions_of({{8}, {8}}, 8)}); }));
  EXPECT_TRUE(fails_with("f32[2, 9]", [&] { attention(x, x, x, {.positions = fixed_values({2, 9}, 1)}); }));
  EXPECT_TRUE(
      fails_with("causal", [&] { attention(x, x, x, {.causal = false, .positions = positions_of({{9}, {9}}, 9)}); }));
}

}  // namespace
}  // namespace quern::testing
