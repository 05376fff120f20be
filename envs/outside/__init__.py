"""Adapters for the tasks of other libraries."""
