"""Five roles read one long generated text, and each looks up a fact in it."""
