subdir('hf')

nn_lib = library(
  'quern-nn',
  files(
    'flat_parameters.cpp',
    'fp8.cpp',
    'generate.cpp',
    'hooked_call.cpp',
    'hooks.cpp',
    'layers.cpp',
    'lora.cpp',
    'lora/adapters.cpp',
    'models/attention.cpp',
    'models/decoder.cpp',
    'models/dialect.cpp',
    'models/kv_cache.cpp',
    'models/latent_attention.cpp',
    'models/mixture.cpp',
    'models/mlp.cpp',
    'models/rotary.cpp',
    'module.cpp',
    'moe/balancer.cpp',
    'moe/experts.cpp',
    'moe/router.cpp',
    'optimizer.cpp',
    'parameter.cpp',
  ) + hf_sources,
  dependencies: [autograd_dep, json_dep],
  install: true,
  implicit_include_directories: false,
)
nn_dep = declare_dependency(link_with: nn_lib, dependencies: autograd_dep)
