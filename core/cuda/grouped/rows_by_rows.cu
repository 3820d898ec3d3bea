// The gradient of a projection's input.
#include <quern/core/cuda/grouped/hopper.cuh>

namespace quern::cuda {

void multiply_rows_by_rows(const GroupedProblem& problem) { multiply_on_hopper<RowMajor, RowMajor, Bf16>(problem); }

}  // namespace quern::cuda
