"""Whether the solver's error changed a posterior, by importance sampling from a finer solver."""
