"""Sample data as users keep it, made into the inputs of a model's calls."""
