"""Finds and runs the Python examples of a manual's pages."""

import re

EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def examples_in(page):
    """Each is padded, so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, each.start(1)) + each[1] for each in EXAMPLE.finditer(text)]


def run_examples(page, examples):
    """Each continues from those before it, and must check its own result."""
    assert examples
    names = {"__name__": "__main__"}
    try:
        for code in examples:
            assert re.search(r"^\s*assert ", code, re.MULTILINE), f"checks nothing: {code.strip()}"
            exec(compile(code, str(page), "exec"), names)
    finally:
        names.clear()
