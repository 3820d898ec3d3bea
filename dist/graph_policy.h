#pragma once

#include <string>
#include <vector>

#include <quern/dist/modes.h>
#include <quern/nn/module.h>

namespace quern::dist {

struct GraphChoice {
  GraphMode mode = GraphMode::none;  ///< never automatic
  std::string reason;                ///< why nothing faster was chosen; empty if the mode was asked for, or is `step`
};

/// `modules` are all that a step calls, and `obstacle` is what else its runs have shown that rules out graphs, if
/// anything. Asking for a mode vouches for the modules, and for what hooks keep; any other obstacle is then refused.
GraphChoice choose_graph_mode(const std::vector<nn::ModuleBase*>& modules, const std::string& obstacle,
                              GraphMode wanted);

}  // namespace quern::dist
