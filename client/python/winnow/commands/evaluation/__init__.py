"""Measures what selection costs a model in quality, for `winnow evaluate`."""
