"""The built-in environments. marl_llm finds them through entry points, like anyone else's."""
