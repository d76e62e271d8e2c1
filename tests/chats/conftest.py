import pytest
from chat_cases import write_tokenizer


@pytest.fixture
def model(tmp_path):
    """The folder of a tokenizer with a ChatML template."""
    return write_tokenizer(tmp_path / "model")
