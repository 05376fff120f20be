"""OpenAI's chat API: a server for it, and the environment that trains a program which calls it."""
