executable('modelled_link', 'modelled_link.cpp', dependencies: trainers_dep, link_language: 'cpp')
