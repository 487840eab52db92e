"""Apart from the samples, which the benchmarks import without pytest."""

import pytest

from tests.adapters.sdk_samples import APIS

each_api = pytest.mark.parametrize("api", APIS.values(), ids=APIS)
each_mode = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
