regression = executable('regression', 'regression.cpp', dependencies: dist_dep, link_language: 'cpp')
test('regression', mpirun, args: ['--oversubscribe', '--allow-run-as-root', '-np', '2', regression], suite: 'examples')
