"""Asynchronous episodes and their branching. No torch."""
