"""The built-in environments. They import only public names, so that users can copy them."""
