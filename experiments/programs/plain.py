"""A team in plain Python. The scout reads the notes, and the chief answers from what the scout says."""

from openai import OpenAI


def run(problem, base_url, api_key):
    return play(problem, OpenAI(base_url=base_url, api_key=api_key))


def play(problem, client):
    def ask(model, text):
        messages = [{"role": "user", "content": text}]
        reply = client.chat.completions.create(model=model, messages=messages, max_tokens=10)
        return reply.choices[0].message.content

    report = ask("scout", f"{' '.join(problem['notes'])}\n{problem['question']}")
    answer = ask("chief", f"{report}\nName the city, in one word.")
    return float(answer.strip(" .\n") == problem["answer"])
