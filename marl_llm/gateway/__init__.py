"""OpenAI's APIs: a server for them, and the environment that trains a program which calls them."""
