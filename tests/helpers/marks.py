"""Splits the cases of a test between the quick suite and the slow one."""

import pytest

# Between them, they have most of the blocks that a runtime may match or rewrite.
VARIED = ("llama", "gemma2", "gemma4", "gpt-oss", "qwen35", "deepseek2", "falcon-h1", "gpt2")


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


def slow_except(names, quick=VARIED):
    return [pytest.param(name) if name in quick else slow(name) for name in names]
