#pragma once

#include <string>
#include <vector>

#include <quern/trainers/report/run_log.h>

namespace quern::trainers {

/// One HTML page that compares the runs, and needs no other file.
std::string render_page(const std::vector<RunLog>& runs);

}  // namespace quern::trainers
