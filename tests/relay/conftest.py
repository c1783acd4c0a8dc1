from contextlib import ExitStack, closing

import pytest

from tests.relay.app import App


@pytest.fixture
def app(live):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(App(live, **options)))
