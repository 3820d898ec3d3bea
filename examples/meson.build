foreach name, ranks : {'tensors': '1', 'regression': '2', 'mixture': '4'}
  example = executable(name, name + '.cpp', dependencies: dist_dep, link_language: 'cpp')
  test(name, mpirun, args: ['--oversubscribe', '--allow-run-as-root', '-np', ranks, example], suite: 'examples')
endforeach

test('preemption', files('../tests/examples/preemption'), args: [files('preemptible.sbatch'), train], suite: 'examples')
