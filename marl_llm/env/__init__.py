"""Environments as rollouts see them. No torch."""
