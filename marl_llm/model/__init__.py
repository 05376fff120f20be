"""One base model, its adapters, and prefix-tree packing."""
