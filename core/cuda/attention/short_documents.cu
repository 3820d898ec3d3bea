// Attention within short documents, for a batch that has more of them than cuDNN has segments. No token here sees many
// keys, so plain loops do: a warp takes some heads of one token, and each lane holds a pack of one head.
#include <quern/core/cuda/attention/documents.cuh>
#include <quern/core/cuda/reduce.cuh>

namespace quern::cuda {
namespace {

constexpr int n = pack_size<BFloat16>;
using Part = Pack<BFloat16>;

struct Place {
  int token;
  int head;
};

template <class Byte>
struct Heads {
  View<Byte>::template Pointer<BFloat16> data;
  int64_t token_stride;
  int64_t head_stride;
  int dim;

  explicit Heads(const View<Byte>& x)
      : data(x.template data<BFloat16>()),
        token_stride(x.strides[1]),
        head_stride(x.strides[2]),
        dim(static_cast<int>(x.shape[3])) {}

  QUERN_DEVICE auto* at(Place place) const { return data + place.token * token_stride + place.head * head_stride; }
};
using Input = Heads<const std::byte>;
using Output = Heads<std::byte>;

QUERN_DEVICE void add_scaled(Floats<n>& total, float factor, const Part& x) {
  for (int i = 0; i < n; ++i) total[i] += factor * x[i];
}

struct Job {
  const int32_t* merged;
  Documents documents;
  AttentionSpec spec;
  const uint32_t* step;
  Input q, k, v;
  int heads;
  int group;  ///< query heads to a key head
  int lanes;  ///< to a head

  Job(const Segments& segments, const AttentionInputs& in)
      : merged(segments.merged),
        documents(in.starts),
        spec(in.spec),
        step(in.step.data<uint32_t>()),
        q(in.q),
        k(in.k),
        v(in.v),
        heads(static_cast<int>(in.q.shape[2])),
        group(static_cast<int>(in.q.shape[2] / in.k.shape[2])),
        lanes(static_cast<int>(std::bit_ceil(blocks_for(std::max(q.dim, v.dim), n)))) {}

  /// Visits `count` heads of each token of a short document. Spare lanes repeat the last head, so the warp stays whole.
  template <class Visit>
  QUERN_DEVICE void for_each(int count, Visit visit) const {
    if (*merged == 0) return;
    const int64_t warps_per_token = ceil_div(int64_t{count} * lanes, warp_size);
    const int64_t warps = int64_t{gridDim.x} * block_size / warp_size;
    for (int64_t i = thread_index() / warp_size; i < documents.tokens * warps_per_token; i += warps) {
      const auto token = static_cast<int>(i / warps_per_token);
      const auto head = static_cast<int>((i % warps_per_token * warp_size + threadIdx.x % warp_size) / lanes);
      if (documents.in_short(token)) visit(Place{token, std::min(head, count - 1)});
    }
  }

  QUERN_DEVICE int column() const { return static_cast<int>(threadIdx.x) % lanes * n; }
  QUERN_DEVICE Part read(const Input& x, Place place) const { return load(x.at(place) + column(), x.dim - column()); }
  QUERN_DEVICE void write(const Output& x, Place place, const Floats<n>& values) const {
    store(x.at(place) + column(), x.dim - column(), make_pack<BFloat16>([&](int i) { return values[i]; }));
  }

  QUERN_DEVICE float dot(const Part& a, const Part& b) const {
    float sum = 0;
    for (int i = 0; i < n; ++i) sum += a[i] * b[i];
    return reduce_lanes(sum, lanes, [](float x, float y) { return x + y; });
  }
  QUERN_DEVICE float score(Place query, Place key) const { return spec.scale * dot(read(q, query), read(k, key)); }

  template <class Visit>
  QUERN_DEVICE void for_each_key(Place query, Visit visit) const {
    for (int key = documents.first_of(query.token); key <= query.token; ++key) visit(Place{key, query.head / group});
  }

  QUERN_DEVICE float log_sum_exp(Place query) const {
    float largest = -INFINITY;
    float sum = 0;
    for_each_key(query, [&](Place key) {
      const float value = score(query, key);
      const float top = fmaxf(largest, value);
      sum = sum * expf(largest - top) + expf(value - top);
      largest = top;
    });
    return largest + logf(sum);
  }

  /// Dropout's factor.
  QUERN_DEVICE float kept(Place query, Place key) const {
    if (spec.dropout.probability == 0) return 1;
    const int64_t seq = documents.seq;
    const int64_t row = (query.token / seq * heads + query.head) * seq + query.token % seq;
    const int64_t position = spec.dropout.offset + row * seq + key.token % seq;
    return spec.dropout.factor(spec.dropout.block(position, step ? *step : 0), static_cast<int>(position % 8));
  }
};

__global__ void forward_kernel(Job job, Output y) {
  job.for_each(job.heads, [&](Place query) {
    const float log_sum = job.log_sum_exp(query);
    Floats<n> total{};
    job.for_each_key(query, [&](Place key) {
      add_scaled(total, expf(job.score(query, key) - log_sum) * job.kept(query, key), job.read(job.v, key));
    });
    job.write(y, query, total);
  });
}

/// Of one query's softmax. The stats that forward left are those of the merged segment, and so of no use here.
struct Row {
  float log_sum;
  float mean_gradient;
};

/// Of one query and one key.
struct Pair {
  float weight;    ///< that forward gave the value
  float gradient;  ///< of the unscaled score

  QUERN_DEVICE Pair(const Job& job, const Input& dy, const Row& row, Place query, Place key) {
    const float p = expf(job.score(query, key) - row.log_sum);
    weight = p * job.kept(query, key);
    gradient = job.spec.scale * (weight * job.dot(job.read(dy, query), job.read(job.v, key)) - p * row.mean_gradient);
  }
};

/// Also sets `rows`, [tokens, heads].
__global__ void query_gradient_kernel(Job job, Input y, Input dy, Row* rows, Output dq) {
  job.for_each(job.heads, [&](Place query) {
    const Row row{job.log_sum_exp(query), job.dot(job.read(dy, query), job.read(y, query))};
    rows[int64_t{query.token} * job.heads + query.head] = row;
    Floats<n> total{};
    job.for_each_key(
        query, [&](Place key) { add_scaled(total, Pair(job, dy, row, query, key).gradient, job.read(job.k, key)); });
    job.write(dq, query, total);
  });
}

__global__ void key_gradient_kernel(Job job, Input dy, const Row* rows, Output dk, Output dv) {
  job.for_each(job.heads / job.group, [&](Place key) {
    const int first = job.documents.first_of(key.token);
    Floats<n> key_total{};
    Floats<n> value_total{};
    for (int token = key.token; job.documents.is_longer(first, token - first); ++token) {
      for (int head = key.head * job.group; head < (key.head + 1) * job.group; ++head) {
        const Place query{token, head};
        const Pair pair(job, dy, rows[int64_t{token} * job.heads + head], query, key);
        add_scaled(key_total, pair.gradient, job.read(job.q, query));
        add_scaled(value_total, pair.weight, job.read(dy, query));
      }
    }
    job.write(dk, key, key_total);
    job.write(dv, key, value_total);
  });
}

/// Few blocks, because they usually find nothing to do.
template <class Kernel, class... Arguments>
void launch(Kernel kernel, const Job& job, Arguments... arguments) {
  kernel<<<resident_blocks(kernel, block_size, job.documents.tokens), block_size, 0, stream()>>>(job, arguments...);
}

}  // namespace

void redo_short_documents(const Segments& segments, const AttentionInputs& inputs, const Out& y) {
  launch(forward_kernel, Job(segments, inputs), Output(y));
}

void redo_short_documents(const Segments& segments, const AttentionInputs& inputs, const In& y, const In& dy,
                          const Out& dq, const Out& dk, const Out& dv) {
  const Job job(segments, inputs);
  Row* rows = scratch<Row>(inputs.starts.numel() * job.heads);
  launch(query_gradient_kernel, job, Input(y), Input(dy), rows, Output(dq));
  launch(key_gradient_kernel, job, Input(dy), rows, Output(dk), Output(dv));
}

}  // namespace quern::cuda
