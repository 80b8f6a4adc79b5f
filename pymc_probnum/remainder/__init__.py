"""What a corrected mesh or simulator still misses: measured at draws, and held by a Gaussian."""
