# This folder links to the five layers, so that headers stand beside their sources and are still <quern/...>.
configure_file(output: 'build_options.h', configuration: {'QUERN_WITH_CUDA': with_cuda.to_int()}, install_dir: get_option('includedir') / 'quern')
quern_includes = include_directories('..')
