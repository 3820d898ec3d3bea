// The gradient of a projection's weights.
#include <quern/core/cuda/grouped/hopper.cuh>

namespace quern::cuda {

void multiply_columns_by_rows(const GroupedProblem& problem) {
  multiply_on_hopper<ColumnMajor, RowMajor, float>(problem);
}

}  // namespace quern::cuda
