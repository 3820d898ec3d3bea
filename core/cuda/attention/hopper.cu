// The passes before and after the kernel of backward.cuh, and the choice between it and cuDNN.
#include <quern/core/cuda/attention/backward.cuh>
#include <quern/core/cuda/attention/hopper.h>

namespace quern::cuda::hopper {
namespace {

/// In both passes a block takes 64 queries of one head.
struct Queries {
  int head;
  int first;
  int sample;
  int64_t index;  ///< in [batch, heads, seq in whole tiles], of the first

  QUERN_DEVICE explicit Queries(int heads)
      : head(static_cast<int>(blockIdx.x % heads)),
        first(static_cast<int>(blockIdx.x / heads) * slab),
        sample(static_cast<int>(blockIdx.y)),
        index((int64_t{sample} * heads + head) * (gridDim.x / heads) * slab + first) {}
};

template <int dim>
__global__ void __launch_bounds__(block_size)
    prepare_kernel(const __grid_constant__ Backward<dim> problem, Heads y, Heads dy, const float* log_sums) {
  const int heads = problem.key_heads * problem.group;
  const int seq = problem.seq;
  constexpr int lanes = block_size / slab;
  constexpr int n = pack_size<BFloat16>;
  const Queries own(heads);
  const int row = static_cast<int>(threadIdx.x / lanes);
  const int query = own.first + row;
  float product = 0;
  if (query < seq) {
#pragma unroll
    for (int i = 0; i < dim / n / lanes; ++i) {
      const int column = own.head * dim + (i * lanes + static_cast<int>(threadIdx.x % lanes)) * n;
      const auto a = load(y.at(own.sample, query, column), n);
      const auto b = load(dy.at(own.sample, query, column), n);
#pragma unroll
      for (int e = 0; e < n; ++e) product += a[e] * b[e];
    }
  }
  for (int distance = 1; distance < lanes; distance *= 2) product += __shfl_xor_sync(whole_warp, product, distance);
  if (threadIdx.x % lanes == 0) {
    const int64_t token = int64_t{own.sample} * seq + min(query, seq - 1);
    // With documents, cuDNN's forward has left them token by token.
    const float log_sum = log_sums[problem.starts ? token * heads + own.head
                                                  : token + (own.sample * int64_t{heads - 1} + own.head) * seq];
    QueryStats<dim>& tile = problem.stats[own.index / tile_queries<dim>];
    const int at = query % tile_queries<dim>;
    tile.log_sums[at] = query < seq ? log_sum * std::numbers::log2e_v<float> : std::numeric_limits<float>::infinity();
    tile.products[at] = product;
    tile.first_keys[at] = problem.starts ? static_cast<float>(problem.starts[token]) : 0;
  }
  auto* zeroed = reinterpret_cast<float4*>(problem.sums + own.index / slab * (dim / slab));
#pragma unroll
  for (int i = 0; i < slab * dim / 4; i += block_size) zeroed[i + threadIdx.x] = {};
}

/// A thread gathers a run of two rows from the four lanes that held it.
template <int dim>
__global__ void __launch_bounds__(block_size)
    finish_kernel(const QuerySums* sums, float scale, int heads, int seq, Heads dq) {
  const Queries own(heads);
  const unsigned run = threadIdx.x % 8;
  const unsigned row = threadIdx.x / 8 % 8;
  const unsigned warp = threadIdx.x / 64;
#pragma unroll
  for (int across = 0; across < dim / slab; ++across) {
    const auto values =
        load<float, 16>(&sums[own.index / slab * (dim / slab) + across][warp][run][size_t{4} * row].x, 16);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = own.first + static_cast<int>(16 * warp + 8 * half + row);
      store(dq.at(own.sample, query, own.head * dim + across * slab + static_cast<int>(8 * run)), query < seq ? 8 : 0,
            make_pack<BFloat16>([&](int i) { return values[i / 2 * 4 + 2 * half + i % 2] * scale; }));
    }
  }
}

bool has_heads_side_by_side(const In& x) { return x.shape[2] == 1 || x.strides[2] == x.shape[3]; }

In as_matrices(const In& x) {
  return {x.bytes, x.dtype, {x.shape[0], x.shape[1], x.shape[2] * x.shape[3]}, x.strides.without(2)};
}

template <class Byte>
Heads heads_of(const View<Byte>& x) {
  return {const_cast<BFloat16*>(x.template data<BFloat16>()), x.strides[0], x.strides[1]};
}

/// cuDNN is slower at each tile, but its blocks are shorter, so it wins where ours would leave much of the GPU idle.
/// Where no heads share keys they are about as long, and half a GPU of them is latency either way.
bool fills_the_gpu(int64_t blocks, int64_t group) {
  const int64_t slots = round_up(blocks, properties().multiProcessorCount);
  return 3 * blocks >= 2 * slots || (group == 1 && blocks < slots / 2);
}

}  // namespace

bool attention_backward(const AttentionInputs& inputs, const In& y, const In& stats, const In& dy, const Out& dq,
                        const Out& dk, const Out& dv) {
  const auto& [spec, step, starts, q, k, v] = inputs;
  const auto batch = static_cast<unsigned>(q.shape[0]);
  const auto seq = static_cast<int>(q.shape[1]);
  const auto heads = static_cast<int>(q.shape[2]);
  const auto key_heads = static_cast<int>(k.shape[2]);
  const auto key_tiles = static_cast<int>(ceil_div(seq, tile_keys));
  const dim3 blocks(blocks_for(key_tiles, 2), key_heads, batch);
  const auto suits = [&](const In& x) {
    return x.shape[3] == q.shape[3] && has_heads_side_by_side(x) && can_describe(as_matrices(x));
  };
  constexpr unsigned max_blocks = 65535;  // which also keeps positions exact as floats
  if (!spec.causal || !(spec.scale > 0) || spec.dropout.probability > 0 || settings().deterministic ||
      (q.shape[3] != slab && q.shape[3] != 2 * slab) || std::max({blocks.x, blocks.y, blocks.z}) > max_blocks ||
      !std::ranges::all_of(std::array{q, k, v, dy, as_input(dq), as_input(dk), as_input(dv)}, suits) ||
      !fills_the_gpu(int64_t{blocks.x} * blocks.y * blocks.z, heads / key_heads))
    return false;

  const auto run = [&]<int dim>() {
    const auto query_tiles = static_cast<int>(ceil_div(seq, tile_queries<dim>));
    const int64_t tiles = int64_t{batch} * heads * query_tiles;
    const Backward<dim> problem{describe(as_matrices(q)),
                                describe(as_matrices(k)),
                                describe(as_matrices(v)),
                                describe(as_matrices(dy)),
                                scratch<QueryStats<dim>>(tiles),
                                scratch<QuerySums>(2 * tiles),
                                starts.data<int32_t>(),
                                heads_of(dk),
                                heads_of(dv),
                                seq,
                                key_heads,
                                heads / key_heads,
                                key_tiles,
                                query_tiles,
                                spec.scale};
    const dim3 slabs(heads * query_tiles * (tile_queries<dim> / slab), batch);
    prepare_kernel<dim><<<slabs, block_size, 0, stream()>>>(problem, heads_of(y), heads_of(dy), stats.data<float>());
    constexpr size_t shared_bytes = sizeof(BackwardShared<dim>);
    static_assert(shared_bytes <= 227 * 1024);
    check(cudaFuncSetAttribute(backward_kernel<dim>, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    backward_kernel<<<blocks, 3 * warpgroup, shared_bytes, stream()>>>(problem);
    finish_kernel<dim><<<slabs, block_size, 0, stream()>>>(problem.sums, spec.scale, heads, seq, heads_of(dq));
  };
  q.shape[3] == slab ? run.operator()<slab>() : run.operator()<2 * slab>();
  return true;
}

}  // namespace quern::cuda::hopper
