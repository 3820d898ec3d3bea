// A projection.
#include <quern/core/cuda/grouped/hopper.cuh>

namespace quern::cuda {

void multiply_rows_by_columns(const GroupedProblem& problem) {
  multiply_on_hopper<RowMajor, ColumnMajor, Bf16>(problem);
}

}  // namespace quern::cuda
