// One pass over the packed projections. Queries and keys are never split out, and their normed values never reach
// memory: a few lanes hold a head in registers, each with a pack of its first half and the pack that turns with it.
#include <quern/core/cuda/reduce.cuh>
#include <quern/core/kernels/rope.h>

namespace quern::cuda {
namespace {

/// The shape of x, and a thread's way to its share of a head.
template <class T>
struct Heads {
  static constexpr int n = pack_size<T>;
  template <class U>
  using Halves = std::array<Pack<U, n>, 2>;

  RopeSpec spec;
  const float* table;
  const T* query_weight;
  const T* key_weight;
  int64_t tokens;
  int64_t seq;
  int per_token;
  int dim;

  Heads(RopeSpec rope, const Shape& shape, const In& angles, const In& for_queries, const In& for_keys)
      : spec(rope),
        table(angles.data<float>()),
        query_weight(for_queries.data<T>()),
        key_weight(for_keys.data<T>()),
        tokens(shape[0] * shape[1]),
        seq(shape[1]),
        per_token(static_cast<int>(shape[2])),
        dim(static_cast<int>(shape[3])) {
    require(dim <= RopeSpec::max_head_dim, "rope: head_dim {} is over {}", dim, RopeSpec::max_head_dim);
  }

  dim3 block() const { return row_block(ceil_div(dim / 2, n)); }

  QUERN_DEVICE static int column() { return static_cast<int>(threadIdx.x) * n; }
  QUERN_DEVICE bool is_query(int head) const { return head < spec.query_heads; }
  QUERN_DEVICE bool turns(int head) const { return head < spec.query_heads + spec.key_heads; }

  /// Zeros unless `present`.
  template <class U>
  QUERN_DEVICE Halves<U> load_head(const U* from, bool present) const {
    const int count = present ? dim / 2 - column() : 0;
    return {load<U, n>(from + column(), count), load<U, n>(from + dim / 2 + column(), count)};
  }

  QUERN_DEVICE void store_head(T* to, const Halves<T>& halves) const {
    store(to + column(), dim / 2 - column(), halves[0]);
    store(to + dim / 2 + column(), dim / 2 - column(), halves[1]);
  }

  QUERN_DEVICE void prefetch_head(const T* from) const {
    if (column() >= dim / 2) return;
    prefetch(from + column());
    prefetch(from + dim / 2 + column());
  }

  QUERN_DEVICE Halves<float> load_angles(int64_t token) const { return load_head(table + token % seq * dim, true); }
  QUERN_DEVICE Halves<T> load_weight(int head) const {
    return load_head(is_query(head) ? query_weight : key_weight, true);
  }
  QUERN_DEVICE float inverse_rms(float squares) const { return rsqrtf(squares / static_cast<float>(dim) + spec.eps); }

  /// Calls `visit` with each half and place in its pack.
  template <class F>
  QUERN_DEVICE static void for_each(F visit) {
#pragma unroll
    for (int e = 0; e < 2 * n; ++e) visit(e / n, e % n);
  }

  template <class U, class F>
  QUERN_DEVICE static Halves<U> make(F value) {
    return {make_pack<U, n>([&](int i) { return value(0, i); }), make_pack<U, n>([&](int i) { return value(1, i); })};
  }

  /// A direction of -1 turns back.
  template <class U, class F>
  QUERN_DEVICE static Halves<U> turn(const Halves<float>& angles, float direction, F value) {
    return make<U>([&](int h, int i) {
      return value(h, i) * angles[0][i] + value(1 - h, i) * (angles[1][i] * (h == 0 ? -direction : direction));
    });
  }
};

/// Neighbouring heads of a token share their angles, and have their loads in flight together.
constexpr int heads_per_group = 4;

template <class T>
__global__ void __launch_bounds__(block_size, 2)
    rope_kernel(Heads<T> heads, const T* input, T* output, float direction) {
  const int64_t groups = ceil_div(heads.per_token, heads_per_group);
  const int64_t token = row_index() / groups;
  const int first = static_cast<int>(row_index() - token * groups) * heads_per_group;
  const int64_t offset = (token * heads.per_token + first) * heads.dim;
  const int count = token < heads.tokens ? heads.per_token - first : 0;

  std::array<std::array<Pack<T>, 2>, heads_per_group> group;
#pragma unroll
  for (int u = 0; u < heads_per_group; ++u) group[u] = heads.load_head(input + offset + u * heads.dim, u < count);
  const auto angles = heads.load_angles(token);

#pragma unroll
  for (int u = 0; u < heads_per_group; ++u) {
    const auto& x = group[u];
    auto y = x;
    if (heads.query_weight) {
      const auto weight = heads.load_weight(first + u);
      float squares = 0;
      heads.for_each([&](int h, int i) { squares += x[h][i] * x[h][i]; });
      const float scale = heads.inverse_rms(sum_row(squares));
      y = heads.template turn<T>(angles, direction, [&](int h, int i) { return x[h][i] * scale * weight[h][i]; });
    } else {
      y = heads.template turn<T>(angles, direction, [&](int h, int i) { return x[h][i]; });
    }
    if (!heads.turns(first + u)) y = x;
    if (u < count) heads.store_head(output + offset + u * heads.dim, y);
  }
}

/// `partials`, if there are any, are [blocks, 2, dim].
template <class T>
__global__ void __launch_bounds__(block_size, 2)
    rope_norm_backward_kernel(Heads<T> heads, const T* input, const T* upstream, T* dx, float* partials) {
  const int64_t total = heads.tokens * heads.per_token;
  const int64_t stride = int64_t{gridDim.x} * blockDim.y;
  std::array<Floats<pack_size<T>>, 2> dquery_weight{};
  std::array<Floats<pack_size<T>>, 2> dkey_weight{};

  for (int64_t index = row_index(); index - threadIdx.y < total; index += stride) {
    const int64_t offset = index * heads.dim;
    const int64_t token = index / heads.per_token;
    const auto head = static_cast<int>(index - token * heads.per_token);
    const bool turns = index < total && heads.turns(head);
    const auto x = heads.load_head(input + offset, turns);
    const auto dy = heads.load_head(upstream + offset, index < total);
    const auto angles = heads.load_angles(token);
    const auto weight = heads.load_weight(head);
    if (index + stride < total) {
      const int64_t next = offset + stride * heads.dim;
      if (heads.turns((head + static_cast<int>(stride)) % heads.per_token)) heads.prefetch_head(input + next);
      heads.prefetch_head(upstream + next);
    }

    const auto grad = heads.template turn<float>(angles, -1, [&](int h, int i) { return dy[h][i]; });
    Floats<2> sums{};
    heads.for_each(
        [&](int h, int i) { sums = {sums[0] + x[h][i] * x[h][i], sums[1] + grad[h][i] * weight[h][i] * x[h][i]}; });
    sums = sum_row(sums);
    const float scale = heads.inverse_rms(sums[0]);
    const float projection = sums[1] * scale / static_cast<float>(heads.dim);

    auto result = dy;
    if (turns) {
      const auto normed = [&](int h, int i) { return x[h][i] * scale; };
      heads.for_each([&](int h, int i) {
        const float term = grad[h][i] * normed(h, i);
        dquery_weight[h][i] += heads.is_query(head) ? term : 0;
        dkey_weight[h][i] += heads.is_query(head) ? 0 : term;
      });
      result = heads.template make<T>(
          [&](int h, int i) { return scale * (grad[h][i] * weight[h][i] - normed(h, i) * projection); });
    }
    if (index < total) heads.store_head(dx + offset, result);
  }

  if (!partials) return;
  const int half = heads.dim / 2;
  partials += int64_t{blockIdx.x} * 2 * heads.dim + heads.column();
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    store_column_sums(partials + int64_t{h} * half, half - heads.column(), dquery_weight[h]);
    store_column_sums(partials + heads.dim + h * half, half - heads.column(), dkey_weight[h]);
  }
}

template <class T>
void launch_rope(const Heads<T>& heads, const In& x, const Out& y, float direction) {
  const dim3 block = heads.block();
  const unsigned blocks = blocks_for(heads.tokens * ceil_div(heads.per_token, heads_per_group), block.y);
  rope_kernel<<<blocks, block, 0, stream()>>>(heads, x.data<T>(), y.data<T>(), direction);
}

}  // namespace

void rope(RopeSpec spec, In x, In table, In query_weight, In key_weight, Out y) {
  with_float_type(y.dtype,
                  [&]<class T>(T) { launch_rope(Heads<T>(spec, y.shape, table, query_weight, key_weight), x, y, 1); });
}

void rope_backward(RopeSpec spec, In x, In table, In query_weight, In key_weight, In dy, Out dx, Out sums) {
  with_float_type(dx.dtype, [&]<class T>(T) {
    const Heads<T> heads(spec, dx.shape, table, query_weight, key_weight);
    if (!query_weight) return launch_rope(heads, dy, dx, -1);

    const auto kernel = rope_norm_backward_kernel<T>;
    const unsigned blocks = resident_blocks(kernel, heads.block(), heads.tokens * heads.per_token);
    float* partials = sums ? scratch<float>(blocks * sums.numel()) : nullptr;
    kernel<<<blocks, heads.block(), 0, stream()>>>(heads, x.data<T>(), dy.data<T>(), dx.data<T>(), partials);
    if (sums) sum_partials(partials, blocks, sums);
  });
}

}  // namespace quern::cuda
