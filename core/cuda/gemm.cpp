// cuBLASLt is column-major, so it is asked for the transpose: y' = b' a'. Its heuristic's first choice is often not
// the fastest, so a large problem's candidates are timed once.
#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <vector>

#include <cublasLt.h>

#include <quern/core/cuda/gemm.h>
#include <quern/core/cuda/handles.h>
#include <quern/core/device.h>

namespace quern::cuda {
namespace {

using Algorithms = std::vector<cublasLtMatmulAlgo_t>;

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("matmul: cuBLASLt failed: {}", cublasLtGetStatusString(status));
}

/// Never destroyed, because CUDA may shut down before static objects do.
cublasLtHandle_t handle() {
  static auto* const instance = [] {
    cublasLtHandle_t made = nullptr;
    check_blas(cublasLtCreate(&made));
    return made;
  }();
  return instance;
}

template <class Setter, class Descriptor, class Attribute, class Value>
void set(Setter setter, Descriptor& descriptor, Attribute attribute, Value value) {
  check_blas(setter(&descriptor, attribute, static_cast<const void*>(&value), sizeof(value)));
}

cudaDataType_t type_of(DType dtype) {
  if (is_fp8(dtype)) return dtype == DType::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  return dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F;
}

/// An operand as cuBLASLt sees it.
struct Matrix {
  DType dtype;
  bool transposed;
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int64_t batch_stride;
  uint32_t alignment;

  explicit Matrix(const In& x)
      : dtype(x.dtype),
        transposed(!leading_dimension(x, 2)),
        batch(x.shape[0]),
        rows(x.shape[transposed ? 1 : 2]),
        columns(x.shape[transposed ? 2 : 1]),
        leading(leading_dimension(x, transposed ? 1 : 2).value()),
        batch_stride(batch > 1 ? x.strides[0] : 0) {
    const uintptr_t bits = reinterpret_cast<uintptr_t>(x.bytes) | (leading | batch_stride) * size_of(dtype);
    // Wider alignments count as one, so that slices of a flat buffer share their choice of algorithm.
    alignment = std::min<uintptr_t>(bits & -bits, 16);
  }

  auto operator<=>(const Matrix&) const = default;

  cublasOperation_t operation() const { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }

  void describe(cublasLtMatrixLayoutOpaque_t& layout) const {
    check_blas(cublasLtMatrixLayoutInit(&layout, type_of(dtype), rows, columns, leading));
    set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch_stride);
  }
};

class Call {
 public:
  /// All that the choice of algorithm depends on: the matrices, a bias, an addend, determinism and the multiprocessors.
  using Key = std::tuple<std::array<Matrix, 4>, bool, bool, bool, int32_t>;

  Call(const Gemm& gemm, std::byte* workspace)
      : gemm_(gemm),
        workspace_(workspace),
        matrices_{Matrix(gemm.b), Matrix(gemm.a), Matrix(gemm.addend ? gemm.addend : as_input(gemm.y)),
                  Matrix(as_input(gemm.y))} {
    for (size_t i = 0; i < matrices_.size(); ++i) matrices_[i].describe(layouts_[i]);
    check_blas(cublasLtMatmulDescInit(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_TRANSA, matrices_[0].operation());
    set(cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_TRANSB, matrices_[1].operation());
    // The count can change how a sum is split, and so its last bits.
    const int free = multiprocessors_for(static_cast<double>(gemm.y.numel() * gemm.a.shape[2] * size_of(gemm.a.dtype)));
    if (gemm.is_large() && !settings().deterministic && free < properties().multiProcessorCount) {
      multiprocessors_ = free;
      set(cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, multiprocessors_);
    }
    if (is_fp8(gemm.a.dtype)) {
      // Left to themselves, the tensor cores keep about 14 bits of an FP8 sum, which is too few for a long one.
      constexpr int64_t max_fast_terms = 16384;
      set(cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_FAST_ACCUM,
          static_cast<int8_t>(gemm.a.shape[2] <= max_fast_terms));
      set(cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.b_scale.bytes);
      set(cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.a_scale.bytes);
    }
    if (gemm.bias) {
      set(cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias.bytes);
    }
  }

  Key key() const {
    return {matrices_, static_cast<bool>(gemm_.bias), gemm_.addend && !accumulates(), settings().deterministic,
            multiprocessors_};
  }

  /// The heuristic's best, in its order.
  Algorithms suggest(int count) {
    cublasLtMatmulPreferenceOpaque_t preference{};
    check_blas(cublasLtMatmulPreferenceInit(&preference));
    const auto prefer = [&](auto attribute, auto value) {
      set(cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, Gemm::workspace_bytes);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, matrices_[0].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, matrices_[1].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, matrices_[2].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, matrices_[3].alignment);
    // The other ways to finish a split sum round its parts to y's dtype, or add them into y itself.
    if (settings().deterministic || gemm_.y.dtype != DType::f32) {
      prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    }

    std::vector<cublasLtMatmulHeuristicResult_t> results(count);
    auto& [a, b, c, d] = layouts_;
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(handle(), &operation_, &a, &b, &c, &d, &preference,
                                                                 count, results.data(), &found);
    require(status == CUBLAS_STATUS_SUCCESS && found > 0, "matmul: cuBLASLt has no kernel for {} {} by {} into {} ({})",
            gemm_.a.dtype, gemm_.a.shape, gemm_.b.shape, gemm_.y.dtype, cublasLtGetStatusString(status));
    Algorithms algorithms;
    for (int i = 0; i < found; ++i) algorithms.push_back(results[i].algo);
    return algorithms;
  }

  cublasStatus_t launch(const cublasLtMatmulAlgo_t& algorithm) {
    std::byte* output = gemm_.y.bytes;
    const float alpha = 1;
    const float beta = gemm_.addend ? 1 : 0;
    auto& [a, b, c, d] = layouts_;
    return cublasLtMatmul(handle(), &operation_, &alpha, gemm_.b.bytes, &a, gemm_.a.bytes, &b, &beta,
                          gemm_.addend ? gemm_.addend.bytes : output, &c, output, &d, &algorithm, workspace_,
                          Gemm::workspace_bytes, stream());
  }

  /// Trials would add to y several times. Such a product takes the choice of the one that first wrote y.
  bool accumulates() const { return gemm_.addend.bytes == gemm_.y.bytes; }

 private:
  const Gemm& gemm_;
  std::byte* workspace_;
  std::array<Matrix, 4> matrices_;  ///< cuBLASLt's A, B, C and D
  std::array<cublasLtMatrixLayoutOpaque_t, 4> layouts_{};
  cublasLtMatmulDescOpaque_t operation_{};
  int32_t multiprocessors_ = 0;  ///< 0 for all
};

/// The milliseconds that `work` takes on the stream. The host waits for it.
template <class F>
float measure(F work) {
  const auto record = [] {
    Event event = make_event(cudaEventDefault);
    check(cudaEventRecord(event.get(), stream()));
    return event;
  };
  const auto start = record();
  work();
  const auto stop = record();
  check(cudaEventSynchronize(stop.get()));
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()));
  return milliseconds;
}

cublasLtMatmulAlgo_t fastest(Call& call, Algorithms algorithms) {
  // A model needs about a third of this. It bounds what shapes that never stop changing can cost.
  static float budget_ms = 3000;
  constexpr float trial_ms = 1;
  constexpr int rounds = 2;
  if (budget_ms <= 0) return algorithms.front();

  // The first launch loads a kernel, and shows whether it takes these operands at all.
  const cublasLtMatmulAlgo_t first = algorithms.front();
  std::erase_if(algorithms, [&](const auto& algorithm) { return call.launch(algorithm) != CUBLAS_STATUS_SUCCESS; });
  if (algorithms.empty()) return first;

  const auto trial = [&](const cublasLtMatmulAlgo_t& algorithm, int repeats) {
    const float elapsed = measure([&] {
      for (int i = 0; i < repeats; ++i) check_blas(call.launch(algorithm));
    });
    budget_ms -= elapsed;
    return elapsed;
  };
  const int repeats = static_cast<int>(std::clamp(trial_ms / trial(algorithms.front(), 1), 1.0F, 20.0F));
  // Going there and back cancels the drift of the clock as the GPU warms.
  std::vector<float> times(algorithms.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t step = 0; step < times.size(); ++step) {
      const size_t i = round % 2 == 0 ? step : times.size() - 1 - step;
      times[i] += trial(algorithms[i], repeats);
    }
  }
  return algorithms[std::ranges::min_element(times) - times.begin()];
}

}  // namespace

void Gemm::run(std::byte* workspace) const {
  constexpr int candidates = 8;
  static std::map<Call::Key, Algorithms> known;

  Call call(*this, workspace);
  Algorithms& algorithms = known[call.key()];
  if (algorithms.empty()) algorithms = call.suggest(is_large() && !settings().deterministic ? candidates : 1);
  if (algorithms.size() > 1 && !stream_is_capturing() && !call.accumulates()) algorithms = {fastest(call, algorithms)};
  check_blas(call.launch(algorithms.front()));
}

}  // namespace quern::cuda
