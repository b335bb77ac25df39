"""Reads Intel's own estimate of speed out of a blob.

The pipeline partitions each stage of a model into programs, and Intel's compiler simulates each program that it builds.
A blob has a record for every call of a program. The record of the first call holds the program, as an ELF file.
"""

import math
import mmap
import re
import struct
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ggmlc.targets.estimate import Estimate, ProgramEstimate, Stage

_RECORD_TAG = struct.pack("<III", 200, 2, 0)  # its type, version and flags
_RECORD_SIZE = struct.Struct("<Q")
# After the index of its device, a record says whether it holds a program. Then comes the size of that program, or the
# index of the record that holds it.
_HOLDS_PROGRAM, _PROGRAM_START, _CALLEE = 8, 17, struct.Struct("<10xQ")
_PROGRAM_SIZE = struct.Struct("<9xQ")
# After the program: whether it is that of experts; their count, how many a token chooses, and the tokens of a step.
_EXPERTS = struct.Struct("<83x?Q8xQQ")
# For prefill, a program for one expert follows for each of some counts of tokens: that count, a flag and its size.
_FOR_ONE_EXPERT = re.compile(rb"(?s)(..)\0{6}\x01.{8}(?=\x7fELF)")

_SECTION_TABLE = struct.Struct("<40xQ12xH")  # in an ELF header: its offset, and its count of entries
_SECTION = struct.Struct("<4xI16xQ32x")  # its type and offset
_METADATA, _PERFORMANCE = 0x8AAA_AAAA, 0x8AAA_AAAE
_PERFORMANCE_TABLE = struct.Struct("<I12xQ")  # its lowest frequency in MHz, and the timer's ticks at that frequency
_NAME = re.compile(
    rb"NPU(?P<platform>\d{4})\0+\w*?_(?P<stage>prefill|kv(?P<slots>\d+)|lm_head)_?(?P<program>\w*?)(__0)?\0"
)
_NAME_WITHIN = 1024  # bytes of the metadata
_STAGES: dict[bytes, Stage] = {b"prefill": "prefill", b"lm_head": "head"}

# In MHz: the timer, and the matrix unit at the frequency for which the compiler logs its estimates.
_CLOCKS = {"3720": (38.4, 1300), "4000": (19.2, 1850), "5010": (19.2, 2100)}


class _Program(NamedTuple):
    platform: str
    stage: Stage
    slots: int  # of the KV cache, for decoding
    name: str
    milliseconds: float


def read_estimate(blob: Path, prompt_tokens: int, chunk: int) -> Estimate | None:
    """None if the blob holds no estimate: a driver's compiler may leave it out, or lay its programs out otherwise."""
    try:
        with blob.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            called = sum(map(_called, _stages(data)), Counter[_Program]())
    except struct.error, LookupError, ValueError, ArithmeticError:
        return None
    # The pipeline builds the decode stage for several lengths of the KV cache. The longest is the slowest.
    longest = max((program.slots for program in called), default=0)
    calls = {program: count for program, count in called.items() if program.slots in (0, longest)}
    prefill, decode, head = (
        sum(count * program.milliseconds for program, count in calls.items() if program.stage == stage)
        for stage in ("prefill", "decode", "head")
    )
    if not (prefill and decode):
        return None

    def described(program: _Program, count: int) -> ProgramEstimate:
        share = count * program.milliseconds / (prefill if program.stage == "prefill" else decode + head)
        return ProgramEstimate(program.stage, program.name, count, round(program.milliseconds, 4), round(share, 4))

    return Estimate(
        platform=next(iter(calls)).platform,
        token_ms=round(decode + head, 3),
        prompt_ms=round(math.ceil(prompt_tokens / chunk) * prefill + head, 3),
        prompt_tokens=prompt_tokens,
        short_prompt_ms=round(prefill + head, 3),
        programs=[described(*each) for each in calls.items()],
    )


def _stages(data: mmap.mmap) -> Iterator[list[bytes]]:
    """Each stage's records, which lie one after another."""
    end = 0
    while (end := data.find(_RECORD_TAG, end)) >= 0:
        records = []
        while data[end : end + len(_RECORD_TAG)] == _RECORD_TAG:
            start = end + len(_RECORD_TAG) + _RECORD_SIZE.size
            end = start + _RECORD_SIZE.unpack_from(data, start - _RECORD_SIZE.size)[0]
            records.append(data[start:end])
        yield records


def _called(records: list[bytes]) -> Counter[_Program]:
    steps = {i: _calls_of_step(record) for i, record in enumerate(records) if record[_HOLDS_PROGRAM]}
    callees = (i if i in steps else _CALLEE.unpack_from(record)[0] for i, record in enumerate(records))
    return sum((steps[callee] for callee in callees), Counter())


def _calls_of_step(record: bytes) -> Counter[_Program]:
    """One call, except for experts in prefill. The host calls each with its own tokens, here an equal share of them."""
    end = _PROGRAM_START + _PROGRAM_SIZE.unpack_from(record)[0]
    routed, experts, chosen, tokens = _EXPERTS.unpack_from(record, end)
    if not routed or tokens == 1:
        return Counter([_program(record[_PROGRAM_START:])])
    starts = {int.from_bytes(found[1], "little"): found.end() for found in _FOR_ONE_EXPERT.finditer(record, end)}
    whole, rest = divmod(math.ceil(tokens * chosen / experts), max(starts))
    sizes = Counter({max(starts): whole}) + Counter({min(size for size in starts if size >= rest): int(rest > 0)})
    calls = Counter[_Program]()
    for size, count in sizes.items():
        program = _program(record[starts[size] :])
        calls[program._replace(name=f"{program.name}_{size}")] = count * min(experts, tokens * chosen)
    return calls


def _program(elf: bytes) -> _Program:
    table, count = _SECTION_TABLE.unpack_from(elf)
    sections = dict(_SECTION.iter_unpack(elf[table : table + count * _SECTION.size]))
    if not (named := _NAME.search(elf, sections[_METADATA], sections[_METADATA] + _NAME_WITHIN)):
        raise LookupError("the program has no name")
    platform = named["platform"].decode()
    timer, matrix_unit = _CLOCKS[platform]
    frequency, ticks = _PERFORMANCE_TABLE.unpack_from(elf, sections[_PERFORMANCE])
    milliseconds = ticks / timer * frequency / matrix_unit / 1000
    stage, slots = _STAGES.get(named["stage"], "decode"), int(named["slots"] or 0)
    return _Program(platform, stage, slots, named["program"].decode(), milliseconds)
