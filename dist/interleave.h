#pragma once

#include <functional>

namespace quern::dist {

/// Runs two passes by turns, starting with `first`: only one runs at any time, until it yields or ends.
/// If one throws, the other is stopped at its next turn, and the exception comes out here.
void interleave(const std::function<void()>& first, const std::function<void()>& second);

/// Whether this is a pass of a pair, whose other one still has work.
bool has_other_pass();
/// Lets the other pass of a pair run, if there is one. Call it just after starting a communication, and before
/// using its result: the other pass's work is then queued in between.
void yield_to_other_pass();

}  // namespace quern::dist
