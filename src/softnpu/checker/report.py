"""What `softnpu.check()` gives: results that print as the text report."""

from softnpu.checker.render.text import to_text
from softnpu.checker.results import Results


class Report(Results):
    def __repr__(self) -> str:
        return to_text(self)
