"""Running statistics of observations and rewards, in ``VecNormalize`` and in Gymnasium's wrappers."""
