from marl_llm.cli import main

main()
