// From the entries of data.train or data.validation to sources of samples.
#pragma once

#include <cstdint>
#include <vector>

#include <quern/trainers/config/config.h>
#include <quern/trainers/data/samples.h>

namespace quern::trainers {

/// What all the files of a run come to.
struct Sources {
  std::vector<Samples::Share> train;
  std::vector<Samples::Share> validation;
  int64_t truncated = 0;
  int64_t dropped = 0;
  bool has_chats = false;
};

Sources open_sources(const Config& config);

/// Fractions such as 0.1 are inexact, so a product that is meant to be whole must not be rounded up past it.
double ceil_product(double fraction, double count);

}  // namespace quern::trainers
