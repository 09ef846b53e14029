"""Env wrappers that Gymnasium lacks."""
