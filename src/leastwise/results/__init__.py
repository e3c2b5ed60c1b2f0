"""What an estimator returns: a `Predictor` and, where theory gives one, an `Inference`."""
