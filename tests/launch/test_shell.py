import os
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from launching import AWKWARD

from paxml_exps.errors import InputError
from paxml_exps.launch import shell

WORDS = st.text(st.sampled_from(" '\"$`\\!~#%*?[]{},;&|<>()=-\n\t\r\x7fa7é\udcff")) | st.text(
    st.characters(exclude_characters="\0", exclude_categories=["Cs"])
)


@given(st.lists(WORDS | WORDS.map("--set={}".format), min_size=1, max_size=20))
@example([AWKWARD, "", "~", "\x017"])
@settings(deadline=None)
def test_bash_reads_back_any_word(words):
    line = " ".join(map(shell.quote, words))
    assert line.isascii() and line.isprintable()
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"])
    assert printed.split(b"\0")[:-1] == list(map(os.fsencode, words))


def test_a_null_character_is_refused():
    with pytest.raises(InputError, match="null"):
        shell.quote("a\0b")
