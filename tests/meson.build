gtest_deps = [dependency('gtest', include_type: 'system'), dependency('gmock', include_type: 'system')]
# Tests spend their time in the library; optimising them only slows the build.
test_options = {'implicit_include_directories': false, 'override_options': ['optimization=0']}

support_lib = static_library('support', 'support/compare.cpp', dependencies: [base_dep, gtest_deps], kwargs: test_options)
support_dep = declare_dependency(link_with: support_lib, include_directories: 'support', dependencies: gtest_deps)
test_main = static_library('main', 'support/main.cpp', dependencies: [base_dep, gtest_deps], kwargs: test_options)
executable_options = test_options + {'link_language': 'cpp', 'link_whole': test_main}

subdir('core')
subdir('autograd')
subdir('nn')
subdir('dist')
subdir('trainers')
subdir('examples')
