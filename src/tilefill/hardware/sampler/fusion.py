"""When a loop's iterations may run as one operation on a long vector.

Such a loop is some vector instructions, and then a step of one vector for each register that they address with. If
any two of the ranges that those sweep are the same or apart, no iteration touches another's elements. If each
reduction has its registers to itself, only that reduction carries anything from one iteration to the next. So running
each instruction for all iterations, in the body's order, leaves what stepping leaves.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tilefill.hardware.sampler.isa import Instruction, Loop


class Sweep(NamedTuple):
    body: list[Instruction]
    pointers: set[int]
    length: int

    def is_independent(self, registers: Sequence[int]) -> bool:
        starts = sorted({registers[pointer] for pointer in self.pointers})
        return all(after - before >= self.length for before, after in pairwise(starts))


def as_sweep(loop: Loop, vlen: int) -> Sweep | None:
    body = [item for item in loop.body if isinstance(item, Instruction)]
    work = [item for item in body if item.name.startswith("V_") and item.name != "V_TOPK_MASK"]
    stepped = [item.operands[0] for item in body[len(work) :]]
    if loop.body != (*work, *(Instruction("S_ADDI_INT", (register, register, vlen)) for register in stepped)):
        return None
    indexes, pointers, offsets = list[int](), set[int](), set[int]()
    for item in work:
        if item.name == "V_RED_MAX_IDX":
            indexes.append(item.operands[0])
            pointers.add(item.operands[1])
            offsets.add(item.operands[2])
        else:
            pointers.update(item.registers("gp"))
    written = [0, loop.counter, *stepped, *indexes]
    floats = [0, *(register for item in work for register in item.registers("f"))]
    totals = [item.registers("f")[0] for item in work if item.name.startswith("V_RED")]
    sound = len(set(written)) == len(written) and all(floats.count(total) == 1 for total in totals)
    return Sweep(body, pointers, loop.times * vlen) if sound and pointers | offsets <= set(stepped) else None
