#pragma once

namespace quern::dist {

/// Whether mpirun or srun started this process as a rank of a job.
bool has_launcher();

}  // namespace quern::dist
