"""Embedding calls, for which LangChain has no callbacks. It drops their usage too, so the wire gives that."""

import inspect
from typing import Any

from langchain_core.embeddings import Embeddings

from eventbus import LlmModel, ModelSpanBlock, model_span
from eventbus._formats.values import text_or_none
from eventbus._support.patches import Function
from eventbus.adapters import Adapter, Patches, contained
from eventbus.integrations.langchain._payloads import provider_for

_METHODS = ("embed_documents", "embed_query", "aembed_documents", "aembed_query")


def observe_classes(adapter: Adapter, patches: Patches, base: type[Any] = Embeddings) -> None:
    """Wrap the methods of a class and of its subclasses. The defaults in `Embeddings` only call those."""
    for name in _METHODS if base is not Embeddings else ():
        if inspect.isfunction(vars(base).get(name)):
            patches.wrap(base, name, lambda method: _observed(adapter, method))
    for subclass in base.__subclasses__():
        observe_classes(adapter, patches, subclass)


def _observed(adapter: Adapter, method: Function) -> Function:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not adapter.is_heard or not (block := _block(self, args, kwargs)):
            return method(self, *args, **kwargs)
        with block:
            block.set_result(vectors := method(self, *args, **kwargs))
            return vectors

    async def acall(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not adapter.is_heard or not (block := _block(self, args, kwargs)):
            return await method(self, *args, **kwargs)
        async with block:
            block.set_result(vectors := await method(self, *args, **kwargs))
            return vectors

    return acall if inspect.iscoroutinefunction(method) else call


@contained("a LangChain embedding model")
def _block(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelSpanBlock | None:
    """The call's span block, or None if there is nothing to embed or no model is named, as in a cache."""
    model_id = next(
        filter(text_or_none, (getattr(model, name, None) for name in ("model", "model_name", "model_id"))), None
    )
    texts = args[0] if args else kwargs.get("texts", kwargs.get("text"))
    if model_id is None or (isinstance(texts, list) and not texts):
        return None
    package = type(model).__module__.partition(".")[0]
    named = package.removeprefix("langchain_") if package.startswith("langchain_") else None
    if getattr(model, "azure_endpoint", None):
        named = "azure"
    provider = provider_for(model, None if named in ("core", "classic", "community") else named)
    return model_span("embeddings", LlmModel(model_id, provider), texts).as_request()
