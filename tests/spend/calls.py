from eventbus import LlmCompletion, Prompt, TokenUsage, llm_span
from eventbus.listeners import Price

PRICES = {"m": Price("0.137", "1.913")}
# Its estimate is 113 tokens, and it uses 110.
PROMPT = Prompt([{"role": "user", "content": "What is up now?"}], generation_config={"max_tokens": 100})
ESTIMATE, USAGE = 113, TokenUsage(10, 100)


class Rejected(Exception):  # noqa: N818
    status_code = 429


def begin(prompt=PROMPT):
    return llm_span("m", prompt).start()


def finish(block, usage=USAGE):
    block.set_result(LlmCompletion("", usage))
    block.end()


def call(usage=USAGE):
    finish(begin(), usage)
