#pragma once

#include <string_view>

#include <nlohmann/json_fwd.hpp>

namespace quern {

/// Anything but one JSON object is an InputError, in which `what` names it.
nlohmann::json parse_json_object(std::string_view text, std::string_view what);

}  // namespace quern
