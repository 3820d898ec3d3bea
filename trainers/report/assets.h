#pragma once

#include <string_view>

namespace quern::trainers {

/// The page that the build puts together from assets/, with `{{data}}` where the runs' JSON belongs.
extern const std::string_view page_template;

}  // namespace quern::trainers
