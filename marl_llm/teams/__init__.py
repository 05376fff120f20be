"""Stored teams in use: evaluation, line-ups, export, `load_team` and serving."""
