# Gives Quern::quern, from the pkg-config file that is installed beside this one.
include(CMakeFindDependencyMacro)
find_dependency(PkgConfig)
if(NOT TARGET Quern::quern)
  pkg_check_modules(QUERN REQUIRED IMPORTED_TARGET GLOBAL "${CMAKE_CURRENT_LIST_DIR}/../../pkgconfig/quern.pc")
  target_compile_features(PkgConfig::QUERN INTERFACE cxx_std_20)
  # A flag, since CMake before 3.25.2 does not know that nvcc has C++20.
  set_property(TARGET PkgConfig::QUERN APPEND PROPERTY INTERFACE_COMPILE_OPTIONS
    "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr>")
  add_library(Quern::quern ALIAS PkgConfig::QUERN)
endif()
