checkpoint_sources = files('folder.cpp', 'index.cpp', 'load.cpp', 'save.cpp', 'snapshot.cpp')
