"""The earlier home of `read_texts`."""

from paxml_exps.data.documents import read_texts as read_texts
