"""Fetching documents and other context for a model."""

from typing import Annotated

from eventbus._records.annotations import Accepts, Copied, Key, Public
from eventbus._records.bundled import bundled
from eventbus._records.payload import Payload
from eventbus.events._base import EndSpanEvent, StartSpanEvent


@bundled
class Retriever(Payload):
    """Something that finds documents for a query."""

    name: Public[str]


@bundled
class ContextProvider(Payload):
    """Something that supplies context to an assistant."""

    name: Public[str]


@bundled
class RetrievalStartEvent(StartSpanEvent):
    """A retriever is about to search."""

    retriever: Accepts[Retriever]
    query: Copied


@bundled
class RetrievalResultEvent(EndSpanEvent):
    """A search ended. `document_count` is filled in when `documents` is a list or a tuple."""

    retriever: Accepts[Retriever]
    documents: Copied
    document_count: Annotated[Public[int | None], Key("documents.count")] = None

    def _complete(self) -> None:
        if self.document_count is None and isinstance(self.documents, list | tuple):
            object.__setattr__(self, "document_count", len(self.documents))


@bundled
class ContextProviderExecutionRequestEvent(StartSpanEvent):
    """A context provider is about to run."""

    context_provider: Accepts[ContextProvider]


@bundled
class ContextProviderExecutionResultEvent(EndSpanEvent):
    """A context provider has returned, failed or been cancelled."""

    context_provider: Accepts[ContextProvider]
    output: Copied
