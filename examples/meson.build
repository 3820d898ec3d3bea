examples = {}
foreach name, layer : {'tensors': dist_dep, 'regression': dist_dep, 'mixture': dist_dep, 'own_model': trainers_dep}
  examples += {name: executable(name, name + '.cpp', dependencies: layer, link_language: 'cpp')}
endforeach
preemptible = files('preemptible.sbatch')
