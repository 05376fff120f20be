"""KVCOMM: a text that several roles read is prefilled once, and its keys and values serve them all."""
