examples = {}
foreach name, layer : {'tensors': dist_dep, 'regression': dist_dep, 'mixture': dist_dep, 'own_model': trainers_dep}
  examples += {name: executable(name, name + '.cpp', dependencies: layer, link_language: 'cpp')}
endforeach

if with_cuda
  own_kernel = {'sources': 'own_kernel.cu', 'cuda_args': nvcc_args, 'override_options': cuda_std}
else
  own_kernel = {'sources': import('fs').copyfile('own_kernel.cu', 'own_kernel.cpp')}
endif
examples += {'own_kernel': executable('own_kernel', dependencies: autograd_dep, link_language: 'cpp', kwargs: own_kernel)}

preemptible = files('preemptible.sbatch')
