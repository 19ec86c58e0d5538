import random
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caffe_on_torch import CaffeError
from tests.damage.parsers import INPUT, PARSERS, damaged


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", PARSERS)
def test_any_input_is_parsed_or_refused_with_our_error(name):
    samples, parse = PARSERS[name]()

    @given(st.binary() | st.integers().map(lambda seed: damaged(samples, random.Random(seed))))
    def check(content):
        Path(INPUT).write_bytes(content)
        with suppress(CaffeError):
            parse()

    check()
