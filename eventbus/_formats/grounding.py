"""Gemini's usage, with the fees of its hosted tools. `generateContent` and Interactions are billed alike."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from eventbus import TokenUsage
from eventbus._formats.usage import field_at
from eventbus._formats.values import count_at, usage_or_none

# Google bills a document's tokens as an image's.
_MEDIA = {"audio": "audio", "image": "image", "video": "video", "document": "image"}
_BILLED_BY_THE_PROMPT = re.compile(r"gemini-[12]\b")


def media_tokens(name: str, parts: Any, key: str = "tokenCount") -> Counter[str]:
    """The usage details for a list of counts by modality. `name` has a `%s` for the medium."""
    details = Counter[str]()
    for part in parts or ():
        if medium := _MEDIA.get(str(field_at(part, "modality")).lower()):
            details[name % medium] += count_at(part, key) or 0
    return details


class HostedTools:
    """What the tools that Google runs itself did for one reply."""

    def __init__(self) -> None:
        #: The distinct queries, each with its kind of search, as the calls and as the grounding metadata give them.
        self._called: set[tuple[str, str]] = set()
        self._grounded: set[tuple[str, str]] = set()
        #: The searches that the usage itself counts.
        self.counted_searches: int | None = None
        #: Fees that no list has a rate for, by the names of their usage details.
        self.fees = Counter[str]()
        #: Whether a tool ran whose results are billed as input, as those of code or of a URL are.
        self.has_billed_results = False

    @property
    def queries(self) -> list[str]:
        # Vertex repeats the calls' queries in the metadata, reworded, so each kind has one source.
        kinds = {kind for kind, _ in self._called}
        return sorted(query for _, query in self._called | {each for each in self._grounded if each[0] not in kinds})

    def read_call(self, tool: str, arguments: object) -> None:
        """`tool` is in lower case, such as "google_search_web" or "url_context"."""
        if tool.startswith("google_search"):
            queries = {("image" if "image" in tool else "web", q) for q in field_at(arguments, "queries") or () if q}
            self._called |= queries
            self.fees["unreported_web_searches"] += not queries
        elif tool == "google_maps":
            self.fees["maps_groundings"] = 1
        else:
            self.has_billed_results = True

    def read_metadata(self, grounding: Mapping[str, Any]) -> None:
        sources = {kind for chunk in grounding.get("groundingChunks") or () for kind in chunk}
        used_maps = "maps" in sources or grounding.get("googleMapsWidgetContextToken")
        if used_maps:
            self.fees["maps_groundings"] = 1
        if grounding.get("retrievalQueries"):
            self.fees["retrieval_groundings"] = 1
        self.has_billed_results |= "retrievedContext" in sources
        for kind in ("web", "image") if "web" in sources or not used_maps else ():  # Maps lists its queries there too
            self._grounded.update((kind, query) for query in grounding.get(f"{kind}SearchQueries") or () if query)

    def usage(
        self, model_id: str, counts: list[Any], media: Counter[str], tool_media: Counter[str]
    ) -> TokenUsage | None:
        """Gemini counts tools' results apart from the prompt and thoughts apart from the reply, and omits zeros."""
        prompt, tool_results, reply, thoughts, cached = counts
        if prompt is None or not all(count is None or (type(count) is int and count >= 0) for count in counts):
            return None
        details = dict(self.fees)
        searches = len(self.queries) if self.counted_searches is None else self.counted_searches
        if self.counted_searches is not None or self._grounded:
            details.pop("unreported_web_searches", None)
        details["web_searches"] = min(searches, 1) if _BILLED_BY_THE_PROMPT.search(model_id) else searches
        if searches and not self.has_billed_results:  # Google does not charge for what a search retrieves
            tool_results, tool_media = 0, Counter()
        elif searches and tool_results:  # the reply does not say which of those tokens are the free ones
            details["mixed_tool_results"] = 1
        whole_input, output = prompt + (tool_results or 0), (reply or 0) + (thoughts or 0)
        return usage_or_none(whole_input, output, cached, None, thoughts, details=details | (media + tool_media))
