"""What every route shares: limits on bodies, keys, errors, logs, metrics and the way to the engine."""
