"""Losses and adapter updates."""
