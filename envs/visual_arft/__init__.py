"""Visual-ARFT: an agent repairs a picture with code, or searches, and answers a question."""
