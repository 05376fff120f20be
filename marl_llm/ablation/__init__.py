"""Sweeps over variants and seeds, and their tables and curves."""
