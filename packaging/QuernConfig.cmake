# Gives Quern::quern, from the pkg-config file that is installed beside this one.
include(CMakeFindDependencyMacro)
find_dependency(PkgConfig)
if(NOT TARGET Quern::quern)
  pkg_check_modules(QUERN REQUIRED IMPORTED_TARGET GLOBAL "${CMAKE_CURRENT_LIST_DIR}/../../pkgconfig/quern.pc")
  target_compile_features(PkgConfig::QUERN INTERFACE cxx_std_20)
  add_library(Quern::quern ALIAS PkgConfig::QUERN)
endif()
