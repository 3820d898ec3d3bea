#include <gtest/gtest.h>

#include "options.h"

int main(int argc, char** argv) {
  quern::testing::apply_flags(argc, argv);
  return RUN_ALL_TESTS();
}
