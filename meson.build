project(
  'quern',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.13',
  default_options: [
    'cpp_std=c++23',
    'debug=false', # not buildtype, which in a subproject would override the next
    'optimization=2',
    'b_ndebug=true',
    'warning_level=2',
    'werror=true',
    'default_library=static',
  ],
)

cpp = meson.get_compiler('cpp')
if cpp.get_id() != 'gcc' or cpp.version().version_compare('<16')
  error('Quern needs GCC 16 or newer, and this build folder has @0@ @1@.'.format(cpp.get_id(), cpp.version()))
endif
# Designated initializers that leave members at their defaults are the house style for options.
add_project_arguments('-Wshadow', '-Wno-missing-field-initializers', language: 'cpp')
# GCC takes any reference that is reached through a temporary handle for a dangling one.
add_project_arguments('-Wno-dangling-reference', language: 'cpp')
# A GCC that is not the system's own has run-time libraries that are not either.
gcc_runtime = run_command('sh', '-c', 'dirname "$(realpath "$("$@" -print-file-name=libstdc++.so)")"', 'sh', cpp.cmd_array(), check: true)
add_project_link_arguments('-Wl,-rpath,' + gcc_runtime.stdout().strip(), language: 'cpp')

with_cuda = add_languages('cuda', required: get_option('cuda'), native: false)

subdir('include/quern')
subdir('core')
subdir('autograd')
subdir('nn')
subdir('dist')
subdir('trainers')

train = executable(
  'train',
  train_main,
  dependencies: trainers_dep,
  link_language: 'cpp',
  install: true,
  install_rpath: with_cuda ? cuda_lib_folder : '',
)
subdir('packaging')

if get_option('tests') and not meson.is_subproject()
  subdir('examples')
  subdir('tests')
  subdir('benchmarks')
endif
