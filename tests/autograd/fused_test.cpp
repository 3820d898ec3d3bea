// Every op of fused.h, against its twin composed of general ops.
#include <cmath>
#include <numbers>

#include "op_case.h"

namespace quern::testing {
namespace {

using X = const Tensors&;

constexpr double eps = 0.01;  // large enough to be missed

Input near_one(int64_t width) { return {{width}, {.center = 1, .spread = 0.5F, .normal = false}}; }

Tensor times(const Tensor& x, const Tensor& weight) { return matmul(x, transpose(weight)); }

std::vector<OpCase> linear_cases() {
  const Input x{{2, 5, 7}};
  const Input weight{{3, 7}};
  const Input bias{{3}};
  const Input y{{2, 5, 3}};
  const auto halves = [](const Tensor& whole) { return split(whole, 0, {4, 5}); };
  const auto biased = [](X t) { return times(t[0], t[1]) + t[2]; };
  const auto with_residual = [](X t) { return linear(t[0], t[1], t[2], {.residual = t[3]}); };
  const auto with_residual_twin = [=](X t) { return biased(t) + t[3]; };
  return {
      {"plain", {x, weight}, [](X t) { return linear(t[0], t[1]); }, [](X t) { return times(t[0], t[1]); }},
      {"vector",
       {{{7}}, weight, bias},
       [](X t) { return linear(t[0], t[1], t[2]); },
       [](X t) { return sum(t[0] * t[1], 1) + t[2]; }},
      {"residual", {x, weight, bias, y}, with_residual, with_residual_twin},
      {"broadcast_residual", {x, weight, bias, {{5, 3}}}, with_residual, with_residual_twin},
      {"input_as_residual",
       {x, {{7, 7}}},
       [](X t) { return linear(t[0], t[1], {}, {.residual = t[0]}); },
       [](X t) { return times(t[0], t[1]) + t[0]; }},
      {"transposed",
       {x, {{7, 3}}, bias},
       [](X t) { return linear(t[0], t[1], t[2], {.transposed = true}); },
       [](X t) { return matmul(t[0], t[1]) + t[2]; }},
      {"joint_apart",
       {x, weight, {{5, 7}}, bias, {{5}}, {{2, 5, 8}}},
       [](X t) { return joint_linear(t[0], {t[1], t[2]}, {t[3], t[4]}, {.residual = t[5]}); },
       [](X t) { return concat({times(t[0], t[1]) + t[3], times(t[0], t[2]) + t[4]}, -1) + t[5]; }},
      {"joint_adjacent",
       {x, {{9, 7}}, {{9}}},
       [=](X t) { return joint_linear(t[0], halves(t[1]), halves(t[2])); },
       biased},
      {"joint_transposed",
       {x, {{7, 3}}, {{7, 5}}},
       [](X t) { return joint_linear(t[0], {t[1], t[2]}, {}, {.transposed = true}); },
       [](X t) { return matmul(t[0], concat({t[1], t[2]}, 1)); }},
      {"large",
       {{{3, 700, 64}}, {{72, 64}}, {{72}}, {{3, 700, 72}}},
       with_residual,
       with_residual_twin,
       Gradient::compared},
  };
}

Tensor rms_twin(const Tensor& x, const Tensor& weight) { return x / sqrt(mean(x * x, -1, true) + eps) * weight; }

Tensor layer_twin(const Tensor& x, const Tensor& weight) { return rms_twin(x - mean(x, -1, true), weight); }

Input fan_in(int64_t rows, int64_t columns) {
  return {{rows, columns}, {.spread = 1 / std::sqrt(static_cast<float>(columns))}};
}

OpCase swiglu_mlp_case(const char* name, const Shape& x, int64_t hidden, Gradient gradient) {
  return {name,
          {{x}, fan_in(hidden, x[-1]), fan_in(hidden, x[-1]), fan_in(x[-1], hidden), {x}},
          [](X t) { return swiglu_mlp(t[0], t[1], t[2], t[3], t[4]); },
          [](X t) {
            return matmul(silu(matmul(t[0], transpose(t[1]))) * matmul(t[0], transpose(t[2])), transpose(t[3])) + t[4];
          },
          gradient};
}

OpCase gelu_mlp_case(const char* name, const Shape& x, int64_t hidden, bool transposed, Gradient gradient) {
  const Input up = fan_in(hidden, x[-1]);
  const Input down = fan_in(x[-1], hidden);
  const auto times = [=](const Tensor& rows, const Tensor& weight) {
    return matmul(rows, transposed ? weight : transpose(weight));
  };
  return {name,
          {{x}, transposed ? down : up, {{hidden}}, transposed ? up : down, {{x[-1]}}, {x}},
          [=](X t) { return gelu_mlp(t[0], t[1], t[2], t[3], t[4], {t[5], transposed}); },
          [=](X t) { return times(gelu_tanh(times(t[0], t[1]) + t[2]), t[3]) + t[4] + t[5]; },
          gradient};
}

/// Three query heads, a key head and a value head.
OpCase rope_case(const char* name, int64_t seq, int64_t dim, bool normed, Gradient gradient) {
  const auto table = [=] { return fixed_values({seq, dim}, 50); };
  const auto fused = [=](X t) {
    return rope(t[0], table(),
                {.query_heads = 3,
                 .key_heads = 1,
                 .query_norm = normed ? t[1] : Tensor(),
                 .key_norm = normed ? t[2] : Tensor(),
                 .eps = eps});
  };
  const auto twin = [=](X t) {
    Tensors heads = split(t[0], 2, {3, 1, 1});
    const Tensors angles = split(unsqueeze(table(), 1), -1, {dim / 2, dim / 2});
    for (const int i : {0, 1}) {
      const Tensors x = split(normed ? rms_twin(heads[i], t[i + 1]) : heads[i], -1, {dim / 2, dim / 2});
      heads[i] = concat({x[0] * angles[0] - x[1] * angles[1], x[1] * angles[0] + x[0] * angles[1]}, -1);
    }
    return concat(heads, 2);
  };
  std::vector<Input> inputs{{{2, seq, 5, dim}}};
  if (normed) inputs.insert(inputs.end(), 2, near_one(dim));
  return {name, inputs, fused, twin, gradient};
}

std::vector<OpCase> row_cases() {
  const Input x{{2, 5, 7}, {.center = 1, .spread = 2}};
  const auto rms = [](X t) { return rms_norm(t[0], t[1], eps); };
  const auto rms_composed = [](X t) { return rms_twin(t[0], t[1]); };
  const auto layer = [](X t) { return layer_norm(t[0], t[1], t[2], eps); };
  const auto layer_composed = [](X t) { return layer_twin(t[0], t[1]) + t[2]; };
  const auto mask = [](const Shape& shape) { return dropout(Tensor::full(shape, 1), 0.25); };
  return {
      {"rms_norm", {x, near_one(7)}, rms, rms_composed},
      {"rms_norm_2048", {{{19, 2048}}, near_one(2048)}, rms, rms_composed, Gradient::compared},
      {"layer_norm", {x, near_one(7), {{7}}}, layer, layer_composed},
      {"layer_norm_384", {{{131, 384}}, near_one(384), {{384}}}, layer, layer_composed, Gradient::compared},
      {"layer_norm_5000", {{{5, 5000}}, near_one(5000), {{5000}}}, layer, layer_composed, Gradient::compared},
      {"layer_norm_unbiased",
       {x, near_one(7)},
       [](X t) { return layer_norm(t[0], t[1], {}, eps); },
       [](X t) { return layer_twin(t[0], t[1]); }},
      {"rms_norm_of_its_weight",
       {{{7}}},
       [](X t) { return rms_norm(t[0], t[0], 1e-5); },
       [](X t) { return rms_norm(t[0] * 1, t[0], 1e-5); }},
      {"layer_norm_frozen",
       {x},
       [](X t) { return layer_norm(t[0], fixed_values({7}, 8, t[0].dtype()), {}, eps); },
       [](X t) { return layer_twin(t[0], fixed_values({7}, 8)); }},
      {"layer_norm_bias_alone",
       {{{7}}},
       [](X t) { return layer_norm(fixed_values({5, 7}, 7), fixed_values({7}, 8, t[0].dtype()), t[0], eps); },
       [](X t) { return layer_twin(fixed_values({5, 7}, 7), fixed_values({7}, 8)) + t[0]; }},
      {"swiglu",
       {{{2, 5, 14}}},
       [](X t) { return swiglu(t[0]); },
       [](X t) { return silu(slice(t[0], -1, 0, 7)) * slice(t[0], -1, 7, 14); }},
      swiglu_mlp_case("swiglu_mlp", {2, 3, 5}, 7, Gradient::checked),
      swiglu_mlp_case("swiglu_mlp_in_tiles", {397, 136}, 200, Gradient::compared),
      gelu_mlp_case("gelu_mlp", {2, 3, 5}, 7, false, Gradient::checked),
      gelu_mlp_case("gelu_mlp_transposed", {6, 5}, 7, true, Gradient::checked),
      gelu_mlp_case("gelu_mlp_in_tiles", {397, 136}, 200, true, Gradient::compared),
      {"dropout", {x}, [](X t) { return dropout(t[0], 0.25); }, [=](X t) { return t[0] * mask(x.shape); }},
      {"dropout_residual",
       {x, x},
       [](X t) { return dropout(t[0], 0.25, t[1]); },
       [=](X t) { return t[0] * mask(x.shape) + t[1]; }},
      {"dropout_broadcast_residual",
       {x, {{7}}},
       [](X t) { return dropout(t[0], 0.25, t[1]); },
       [=](X t) { return t[0] * mask(x.shape) + t[1]; }},
      rope_case("rope", 3, 6, false, Gradient::checked),
      rope_case("rope_norm", 3, 6, true, Gradient::checked),
      rope_case("rope_norm_128", 37, 128, true, Gradient::compared),
  };
}

OpCase attention_case(const char* name, const Shape& q, int64_t key_heads, int64_t value_dim,
                      const AttentionOptions& options, Gradient gradient = Gradient::compared) {
  const Shape k = q.with(2, key_heads);
  return {name,
          {{q}, {k}, {k.with(3, value_dim)}},
          [=](X t) { return attention(t[0], t[1], t[2], options); },
          [=](X t) { return composed_attention(t[0], t[1], t[2], options); },
          gradient};
}

OpCase packed_case(const char* name, const Shape& qkv, const AttentionOptions& options, Gradient gradient) {
  const auto twin = [=](X t) {
    const Tensors parts = split(t[0], 2, {qkv[2] - 4, 2, 2});
    return composed_attention(parts[0], parts[1], parts[2], options);
  };
  return {name, {{qkv}}, [=](X t) { return packed_attention(t[0], 2, options); }, twin, gradient};
}

/// Causal, with heads of 3 and two query heads to a key head.
double attention_by_hand(const Hosts& x, Host::Index at) {
  const auto weight = [&](int64_t key) {
    const auto term = [&](int64_t d) { return x[0](at[0], at[1], at[2], d) * x[1](at[0], key, at[2] / 2, d); };
    return std::exp(add_up(3, term) / std::numbers::sqrt3);
  };
  const auto weighted = [&](int64_t key) { return weight(key) * x[2](at[0], key, at[2] / 2, at[3]); };
  return add_up(at[1] + 1, weighted) / add_up(at[1] + 1, weight);
}

// cuDNN draws its own dropout masks, so the cases with dropout have heads that it does not take.
std::vector<OpCase> attention_cases() {
  return {
      {"composed",
       {{{2, 5, 4, 3}}, {{2, 5, 2, 3}}, {{2, 5, 2, 2}}},
       [](X t) { return composed_attention(t[0], t[1], t[2]); },
       by_element({2, 5, 4, 2}, attention_by_hand)},
      attention_case("grouped", {2, 5, 4, 3}, 2, 5, {}, Gradient::checked),
      attention_case("unmasked_and_scaled", {2, 37, 3, 3}, 3, 3, {.causal = false, .scale = 0.3}, Gradient::checked),
      attention_case("one_position", {2, 1, 2, 8}, 1, 8, {}),
      attention_case("dropout", {2, 71, 4, 6}, 2, 6, {.dropout = 0.25}, Gradient::checked),
      attention_case("heads_of_64", {2, 67, 4, 64}, 1, 64, {}),
      attention_case("narrower_values", {1, 35, 2, 64}, 2, 32, {}),
      attention_case("odd_heads", {2, 67, 4, 100}, 2, 60, {}),
      packed_case("packed_heads_of_60", {2, 131, 8, 60}, {}, Gradient::compared),
      packed_case("packed", {2, 5, 8, 3}, {.dropout = 0.25}, Gradient::checked),
      packed_case("packed_heads_of_8", {2, 17, 8, 8}, {}, Gradient::compared),
      packed_case("packed_heads_of_128", {1, 131, 8, 128}, {}, Gradient::compared),
  };
}

/// Every third is not scored.
Tensor targets(const Shape& shape, int64_t classes) {
  std::vector<int32_t> ids = random_ids(shape, 1, 0, static_cast<int32_t>(classes)).ints();
  for (size_t i = 1; i < ids.size(); i += 3) ids[i] = -100;
  return Tensor::from_ints(ids, shape);
}

Tensor loss_twin(const Tensor& logits) {
  const Tensor ids = cast(unsqueeze(targets(logits.shape().without(-1), logits.size(-1)), -1), DType::f32);
  const Tensor scored = less(Tensor::full({}, -1), ids);
  return -sum(gather(log_softmax(logits), -1, cast(ids * scored, DType::i32)) * scored);
}

OpCase head_case(const char* name, const Shape& x, int64_t classes, int64_t chunk_rows, Gradient gradient) {
  return {name,
          {{x}, {{classes, x[-1]}, {.spread = 0.3F}}},
          [=](X t) { return linear_cross_entropy(t[0], t[1], targets(x.without(-1), classes), chunk_rows); },
          [](X t) { return loss_twin(times(t[0], t[1])); },
          gradient};
}

std::vector<OpCase> loss_cases() {
  const auto frozen = [](const Tensor& like) { return fixed_values({11, 7}, 8, like.dtype()) / 4; };
  return {
      {"cross_entropy",
       {{{2, 5, 7}}},
       [](X t) { return cross_entropy(t[0], targets({2, 5}, 7)); },
       [](X t) { return loss_twin(t[0]); }},
      head_case("one_chunk", {2, 5, 7}, 11, 0, Gradient::checked),
      head_case("uneven_chunks", {2, 5, 7}, 11, 3, Gradient::checked),
      head_case("vocabulary_257", {3, 43, 64}, 257, 48, Gradient::compared),
      head_case("vocabulary_50257", {1, 11, 8}, 50257, 4, Gradient::compared),
      head_case("several_tiles", {3, 131, 72}, 1003, 300, Gradient::compared),
      {"frozen_head",
       {{{5, 7}}},
       [=](X t) { return linear_cross_entropy(t[0], frozen(t[0]), targets({5}, 11), 2); },
       [=](X t) { return loss_twin(times(t[0], frozen(t[0]))); }},
      {"frozen_input",
       {{{5, 7}}},
       [=](X t) { return linear_cross_entropy(frozen(t[0]), t[0], targets({11}, 5), 4); },
       [=](X t) { return loss_twin(times(frozen(t[0]), t[0])); }},
  };
}

INSTANTIATE_TEST_SUITE_P(Linear, OpTest, ::testing::ValuesIn(linear_cases()), OpTest::name);
INSTANTIATE_TEST_SUITE_P(Rows, OpTest, ::testing::ValuesIn(row_cases()), OpTest::name);
INSTANTIATE_TEST_SUITE_P(Attention, OpTest, ::testing::ValuesIn(attention_cases()), OpTest::name);
INSTANTIATE_TEST_SUITE_P(Loss, OpTest, ::testing::ValuesIn(loss_cases()), OpTest::name);

}  // namespace
}  // namespace quern::testing
