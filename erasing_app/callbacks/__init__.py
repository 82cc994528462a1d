"""Lightning callbacks and loggers: checkpoints, metrics, progress, seeding and hard-sample selection."""
