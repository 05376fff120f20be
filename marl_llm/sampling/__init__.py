"""Samplers: token ids in, completions out."""
