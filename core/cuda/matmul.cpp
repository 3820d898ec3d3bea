// The bias and the addend join the product in the GEMM's epilogue, so it is written once. Transposed operands are
// read where they lie, and an odd vocabulary needs no padded copy of its weights.
#include <algorithm>

#include <quern/core/cuda/context.h>
#include <quern/core/cuda/gemm.h>
#include <quern/core/kernels/elementwise.h>
#include <quern/core/kernels/matmul.h>

namespace quern::cuda {
namespace {

/// Tensor cores want runs of 16 bytes.
constexpr int64_t vector_bytes = 16;

bool is_aligned(const In& x) { return reinterpret_cast<uintptr_t>(x.bytes) % vector_bytes == 0; }

In contiguous_copy(const In& x) {
  const Out result{scratch_bytes(x.byte_count()), x.dtype, x.shape, row_major_strides(x.shape)};
  copy(x, result);
  return as_input(result);
}

struct Range {
  int64_t begin;
  int64_t end;

  template <class Byte>
  View<Byte> of(const View<Byte>& x, int dim) const {
    return x.slice(dim, begin, end);
  }
  Gemm batches(const Gemm& g) const { return {of(g.a, 0), of(g.b, 0), g.bias, of(g.addend, 0), of(g.y, 0)}; }
  Gemm rows(const Gemm& g) const { return {of(g.a, 1), g.b, g.bias, of(g.addend, 1), of(g.y, 1)}; }
  Gemm columns(const Gemm& g) const { return {g.a, of(g.b, 2), of(g.bias, -1), of(g.addend, 2), of(g.y, 2)}; }
  Gemm terms(const Gemm& g) const { return {of(g.a, 2), of(g.b, 1), g.bias, g.addend, g.y}; }
};

/// Whether x is contiguous along `dim`, which is long and has a padded stride but an odd size.
bool has_ragged_edge(const In& x, int dim) {
  constexpr int64_t long_enough = 1024;
  const int64_t vector = vector_bytes / size_of(x.dtype);
  const auto leading = leading_dimension(x, dim);
  return leading && *leading % vector == 0 && x.shape[dim] % vector != 0 && x.shape[dim] > long_enough;
}

/// The fast kernels want contiguous sizes, not just strides, to be whole vectors. So a ragged edge gets its own GEMM.
void multiply(const Gemm& gemm, std::byte* workspace) {
  // An edge of one would be a matrix-vector product, for which there may be no epilogue.
  const auto bulk = [](int64_t size) { return Range{0, (size - 2) / 64 * 64}; };
  const auto edge = [&](int64_t size) { return Range{bulk(size).end, size}; };
  const int64_t m = gemm.y.shape[1];
  const int64_t n = gemm.y.shape[2];
  const int64_t k = gemm.a.shape[2];
  if (gemm.a.dtype != DType::bf16 || !gemm.is_large()) return gemm.run(workspace);

  if (has_ragged_edge(gemm.a, 1)) {
    edge(m).rows(gemm).run(workspace);
    multiply(bulk(m).rows(gemm), workspace);
  } else if (has_ragged_edge(as_input(gemm.y), 2) || has_ragged_edge(gemm.b, 2)) {
    edge(n).columns(gemm).run(workspace);
    multiply(bulk(n).columns(gemm), workspace);
  } else if (has_ragged_edge(gemm.a, 2) || has_ragged_edge(gemm.b, 1)) {
    // The few terms go first, so that it is their small sum that is rounded twice.
    edge(k).terms(gemm).run(workspace);
    bulk(k).terms({gemm.a, gemm.b, {}, as_input(gemm.y), gemm.y}).run(workspace);
  } else {
    gemm.run(workspace);
  }
}

/// The epilogue is not offered for every dtype, alignment and matrix-vector product.
bool epilogue_takes(const In& bias, const In& a, const Out& y) {
  return a.dtype == y.dtype && is_aligned(bias) && bias.strides[-1] == 1 && y.shape[1] > 1 && y.shape[2] > 1 &&
         a.shape[2] > 1;
}

}  // namespace

void matmul(In a, In b, In bias, In addend, Out y) {
  // cuBLASLt refuses rows that overlap, as broadcast ones do.
  if (!leading_dimension(a, 1) && !leading_dimension(a, 2)) a = contiguous_copy(a);
  if (!leading_dimension(b, 1) && !leading_dimension(b, 2)) b = contiguous_copy(b);
  if (addend && !leading_dimension(addend, 2)) addend = contiguous_copy(addend);

  if (bias && !epilogue_takes(bias, a, y)) {
    const In broadcast_bias{bias.bytes, bias.dtype, y.shape, {0, 0, bias.strides[-1]}};
    if (addend) {
      binary(fn::Add{}, addend, broadcast_bias, y);
    } else {
      copy(broadcast_bias, y);
    }
    bias = {};
    addend = as_input(y);
  }

  constexpr int64_t max_batch = 65535;  // of a grid's z
  std::byte* workspace = scratch_bytes(Gemm::workspace_bytes);
  for (int64_t first = 0; first < y.shape[0]; first += max_batch) {
    const Range range{first, std::min(first + max_batch, y.shape[0])};
    multiply(range.batches({a, b, bias, addend, y}), workspace);
  }
}

}  // namespace quern::cuda
