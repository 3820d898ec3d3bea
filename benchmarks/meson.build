executable('modelled_link', 'modelled_link.cpp', dependencies: trainers_dep, link_language: 'cpp')
executable('library', 'library.cpp', dependencies: trainers_dep, link_language: 'cpp')
executable('kernels', ['kernels.cpp', 'kernel_cases.cpp'], dependencies: autograd_dep, link_language: 'cpp')
