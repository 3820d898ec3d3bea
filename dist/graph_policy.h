#pragma once

#include <string>

#include <quern/dist/modes.h>
#include <quern/nn/outsiders.h>

namespace quern::dist {

struct GraphChoice {
  GraphMode mode = GraphMode::none;  ///< never automatic
  std::string reason;                ///< why nothing faster was chosen; empty if the mode was asked for, or is `step`
};

/// Asking for a mode vouches for the model's modules, but never for a hook: one that the mode cannot serve is refused.
GraphChoice choose_graph_mode(nn::ModuleBase& model, const nn::Outsiders& outsiders, GraphMode wanted);

}  // namespace quern::dist
