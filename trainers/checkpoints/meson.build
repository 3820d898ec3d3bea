checkpoints_sources = files('experiment.cpp', 'export_folder.cpp', 'saved_model.cpp', 'saves.cpp')
