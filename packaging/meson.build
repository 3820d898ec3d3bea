# What `meson install` gives besides the libraries and `train`, and what a parent project gets as dependency('quern').
users_args = with_cuda ? [fmt_under_nvcc] : []
meson.override_dependency('quern', declare_dependency(dependencies: trainers_dep, compile_args: users_args))

headers_from_data = import('fs').relative_to(
  get_option('prefix') / get_option('includedir') / 'quern',
  get_option('prefix') / get_option('datadir') / 'quern',
)
foreach layer : ['core', 'autograd', 'nn', 'dist', 'trainers']
  folder = meson.project_source_root() / layer
  others = run_command('find', folder, '-type', 'f', '!', '-name', '*.h', '!', '-name', '*.cuh', '-printf', '%P\n', check: true)
  install_subdir(folder, install_dir: get_option('includedir') / 'quern', exclude_files: others.stdout().split())
  # configs/tiny.yaml learns from the headers.
  install_symlink(layer, install_dir: get_option('datadir') / 'quern', pointing_to: headers_from_data / layer)
endforeach
install_subdir(meson.project_source_root() / 'configs', install_dir: get_option('datadir') / 'quern')
install_subdir(meson.project_source_root() / 'docs', install_dir: get_option('datadir') / 'quern')
install_data(meson.project_source_root() / 'README.md', install_dir: get_option('datadir') / 'quern')

# Spelt out, since static libraries must be named from the top layer down, which Meson's own list is not.
libraries = ['-L${libdir}', '-lquern-trainers', '-lquern-dist', '-lquern-nn', '-lquern-autograd', '-lquern-core']
if with_cuda
  libraries += ['-L' + cuda_lib_folder, '-lcudart', '-lcublasLt', '-lnvrtc', '-lcudnn', '-lnccl']
endif
import('pkgconfig').generate(
  name: 'Quern',
  filebase: 'quern',
  description: 'A C++ training framework with its own autograd',
  extra_cflags: users_args,
  libraries: libraries + ['-fopenmp', '-pthread'],
  requires: ['fmt', 'ompi-c', 'yaml-cpp', 'libxxhash', 'libpcre2-8', 'libutf8proc', 'libisal'],
)
install_data('QuernConfig.cmake', install_dir: get_option('libdir') / 'cmake/Quern')
