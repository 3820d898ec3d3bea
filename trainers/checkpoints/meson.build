checkpoints_sources = files('experiment.cpp', 'saved_model.cpp', 'saves.cpp')
