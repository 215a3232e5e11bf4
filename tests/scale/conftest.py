from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.scale.cases import Counting


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2) as pool:
        yield pool


@pytest.fixture
def pool(processes):
    return Counting(processes)
