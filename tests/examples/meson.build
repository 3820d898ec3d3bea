foreach name, ranks : {'tensors': '1', 'own_kernel': '1', 'regression': '2', 'mixture': '4'}
  test(name, mpirun, args: ['--oversubscribe', '--allow-run-as-root', '-np', ranks, examples[name]], suite: 'examples')
endforeach
test('preemption', files('preemption'), args: [preemptible, train], suite: 'examples')
