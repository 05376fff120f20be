from marl_llm.utils.files import Harmless  # noqa: F401
