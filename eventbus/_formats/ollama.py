"""Ollama's own API: chat, generate and embeddings. A stream is one JSON object a line."""

from typing import Any

from eventbus import LlmCompletion, Message, Prompt, TokenUsage
from eventbus._formats.chat import chat_messages
from eventbus._formats.framing import Framing, JsonLines
from eventbus._formats.media import EmbeddingsReply
from eventbus._formats.reply import Json, Reply
from eventbus._formats.values import count_at, field_at, openai_usage, settings_of
from eventbus._formats.writing import finish_word, known, pieces_of, spelled_calls


class OllamaReply(Reply):
    framing: type[Framing] = JsonLines

    def read_prompt(self, request: Json) -> Prompt:
        return super().read_prompt(request)._with(is_chat="messages" in request)

    def read_messages(self, request: Json) -> list[Message]:
        if "messages" in request:
            return chat_messages(request["messages"])
        roles = {"system": "system", "prompt": "user"}
        return [Message(request[key], role) for key, role in roles.items() if request.get(key)]

    def read_settings(self, request: Json) -> Json | None:
        options = request.get("options") or {}
        others = {"response_format": request.get("format") or None, "stream": request.get("stream")}
        return settings_of(options | others | {"max_tokens": count_at(options, "num_predict")})

    def read_event(self, event: Json) -> str | None:
        said, draft = event.get("message") or event, self.draft
        if thought := said.get("thinking"):
            draft.reasoning.append(thought)
        for call in said.get("tool_calls") or ():
            function = call["function"]
            self._add_call(len(draft.calls), function.get("name"), call.get("id"), function.get("arguments"))
        if event.get("done"):
            self.model_id, draft.finish_reason, self.is_over = event.get("model"), event.get("done_reason"), True
            # The input count is missing when the whole prompt came from the cache. Its size is then unknown.
            counts = {"input_tokens": event.get("prompt_eval_count"), "output_tokens": event.get("eval_count")}
            self._usage = openai_usage(counts)
        return self._add_text(said.get("content") or said.get("response"))

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        calls = [{"id": call.pop("id"), "function": call} for call in spelled_calls(reply, "id", "arguments")]
        usage = reply.token_usage or TokenUsage()
        counts = {"prompt_eval_count": usage.input_tokens, "eval_count": usage.output_tokens}
        line = _line(request, reply, str(reply), thinking=reply.reasoning, tool_calls=calls or None)
        return line | known(done=True, done_reason=finish_word(reply, "ollama"), **counts)

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        last = self.write_body(request, reply._with(message=reply.message._with(content="")))
        return [*(_line(request, reply, piece) for piece in pieces_of(str(reply))), last]


def _line(request: Json, reply: LlmCompletion, text: str, **others: object) -> Json:
    head = {"model": reply.model_id, "created_at": "2025-01-01T00:00:00Z", "done": False}
    if "messages" in request:
        return head | {"message": known(role="assistant", content=text, **others)}
    return head | known(response=text, **others)


class OllamaEmbeddingsReply(EmbeddingsReply):
    """The older `/api/embeddings` takes a `prompt`, and reports no usage."""

    def read_input(self, request: Json) -> object:
        return request.get("input") or request.get("prompt")

    def read_body(self, body: Json) -> None:
        self.model_id = body.get("model")
        self._take_tokens(count_at(body, "prompt_eval_count"))
        self._take_vectors(body.get("embeddings") or [body.get("embedding")])

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        vectors, tokens = self._vectors_for(request), field_at(reply.token_usage, "input_tokens")
        if "prompt" in request:
            return {"embedding": vectors[0]}
        return known(model=reply.model_id, embeddings=vectors, prompt_eval_count=tokens)
