// Small scans over a batch's tokens. Each thread takes a run of neighbours, and one scan of the block joins the runs.
#include <cub/block/block_scan.cuh>

#include <quern/core/cuda/attention/documents.cuh>

namespace quern::cuda {
namespace {

using Scan = cub::BlockScan<int, max_block_size>;

/// Calls `visit` on this thread's run of [0, count).
template <class Visit>
QUERN_DEVICE void for_own_run(int count, Visit visit) {
  const int length = (count + max_block_size - 1) / max_block_size;
  const int begin = static_cast<int>(threadIdx.x) * length;
  for (int i = begin; i < std::min(begin + length, count); ++i) visit(i);
}

/// A block takes one sample.
__global__ void __launch_bounds__(max_block_size)
    find_documents_kernel(const int32_t* positions, int32_t* starts, int seq) {
  __shared__ Scan::TempStorage storage;
  const int64_t row = int64_t{blockIdx.x} * seq;
  int latest = 0;
  for_own_run(seq, [&](int i) { latest = starts_document(positions + row, i) ? i : latest; });
  Scan(storage).ExclusiveScan(latest, latest, 0, [](int a, int b) { return a > b ? a : b; });
  for_own_run(seq, [&](int i) { starts[row + i] = latest = starts_document(positions + row, i) ? i : latest; });
}

/// A block takes one query.
__global__ void bias_kernel(const int32_t* starts, BFloat16* bias, int64_t seq) {
  // Finite and moderate, or a tile of nothing but hidden keys would make the running softmax NaN.
  constexpr float hidden = -65536;
  const int64_t query = blockIdx.x;
  for (int64_t key = threadIdx.x; key < seq; key += block_size) {
    store_one(bias + query * seq + key, key < starts[query] ? hidden : 0);
  }
}

/// One block does it all. `firsts`, [capacity + 1], is for each segment's first token.
__global__ void __launch_bounds__(max_block_size)
    segments_kernel(Documents documents, int capacity, std::array<int64_t, Segments::operands> token_strides,
                    int32_t* firsts, Segments segments) {
  __shared__ Scan::TempStorage storage;
  bool merged = false;
  const auto begins = [&](int token) {
    if (documents.first_of(token) != token) return false;
    return !merged || documents.starts[token] == 0 || !documents.in_short(token) || !documents.in_short(token - 1);
  };
  int next = 0;
  int count = 0;
  const auto number = [&] {
    int own = 0;
    for_own_run(documents.tokens, [&](int token) { own += begins(token) ? 1 : 0; });
    Scan(storage).ExclusiveSum(own, next, count);
    __syncthreads();
  };
  number();
  merged = count > capacity;
  if (merged) number();
  for_own_run(documents.tokens, [&](int token) {
    if (begins(token)) firsts[next++] = token;
  });
  __syncthreads();

  const auto first_of = [&](int segment) { return segment < count ? firsts[segment] : documents.tokens; };
  for_own_run(capacity + 1, [&](int i) {
    if (i < capacity) segments.lengths[i] = first_of(i + 1) - first_of(i);
    for (int j = 0; j < Segments::operands; ++j) segments.offsets[j][i] = first_of(i) * token_strides[j];
  });
  if (threadIdx.x == 0) *segments.merged = merged ? 1 : 0;
}

}  // namespace

void find_documents(In positions, Out starts) {
  find_documents_kernel<<<static_cast<unsigned>(starts.shape[0]), max_block_size, 0, stream()>>>(
      positions.data<int32_t>(), starts.data<int32_t>(), static_cast<int>(starts.shape[1]));
}

void* make_document_bias(const In& starts) {
  const int64_t seq = starts.shape[1];
  auto* bias = scratch<BFloat16>(starts.numel() * seq);
  bias_kernel<<<static_cast<unsigned>(starts.numel()), block_size, 0, stream()>>>(starts.data<int32_t>(), bias, seq);
  return bias;
}

Segments make_segments(const In& starts, const std::array<int64_t, Segments::operands>& token_strides) {
  const int64_t capacity = Segments::capacity(starts.shape[0], starts.shape[1]);
  Segments segments{.lengths = scratch<int32_t>(capacity), .offsets = {}, .merged = scratch<int32_t>(1)};
  for (int64_t*& offsets : segments.offsets) offsets = scratch<int64_t>(capacity + 1);
  auto* firsts = scratch<int32_t>(capacity + 1);
  segments_kernel<<<1, max_block_size, 0, stream()>>>(Documents(starts), static_cast<int>(capacity), token_strides,
                                                      firsts, segments);
  return segments;
}

}  // namespace quern::cuda
