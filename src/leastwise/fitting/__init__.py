"""Running an estimator on data, and using its result: validation, statistics, prediction and updates."""
