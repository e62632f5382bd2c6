"""The text of an `asm` statement, as a block of instructions that a warp can run."""

import re
from functools import cache

import numpy as np

from ..memory import POISON, Fault
from ..threads import Register
from .operands import Address, Immediate, Negated, Pair, Sink, Slot, Special, Vector
from .table import OPCODES, PRED, TYPES, Step, opcode

_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$%=]+):(?!:)|(?P<text>[^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")


@opcode("bra", "uni")
def branch(step):
    """`Block.resume` moves the threads."""


class Instruction:
    def __init__(self, text, scope):
        self.text = text
        guard, dotted, operands = _INSTRUCTION.fullmatch(text).groups()
        words = dotted.split(".")
        prefixes = (".".join(words[:count]) for count in range(len(words), 0, -1))
        self.name = next((prefix for prefix in prefixes if prefix in OPCODES), None)
        if self.name is None:
            raise NotImplementedError(f"the emulator lacks the opcode of `{text}`")
        self.opcode, rest = OPCODES[self.name], words[self.name.count(".") + 1 :]
        self.types = [word for word in rest if word in TYPES]
        self.modifiers = [word for word in rest if word not in TYPES]
        for word in self.modifiers:
            if not self.opcode.modifiers.fullmatch(word):
                raise NotImplementedError(f"the emulator lacks the .{word} of `{text}`")
        self.guard = guard and self._operand(guard, scope)
        self.label = operands.strip() if self.name == "bra" else None
        self.operands = [] if self.label else self._operands(operands, scope)

    def _operands(self, text, scope):
        return [self._operand(part.strip(), scope) for part in _OPERAND.findall(text)]

    def _operand(self, text, scope):
        if text in scope:
            return scope[text]
        if text[0] == "[":
            place, _, coordinates = text[1:-1].partition(",")
            base, *offsets = (term.strip() for term in place.split("+"))
            return Address(
                self._operand(base, scope),
                sum(int(offset, 0) for offset in offsets),
                self._operand(coordinates.strip(), scope) if coordinates else None,
            )
        if text[0] == "{":
            return Vector(self._operands(text[1:-1], scope))
        if text[0] == "!":
            return Negated(self._operand(text[1:], scope))
        if "|" in text:
            return Pair(*(self._operand(part.strip(), scope) for part in text.split("|")))
        try:
            return Sink() if text == "_" else Special(text) if text[0] == "%" else Immediate(text)
        except (KeyError, ValueError):
            raise NotImplementedError(f"the emulator lacks the operand {text} of `{self.text}`") from None

    def step(self, warp, registers, mask):
        """None if its guard leaves no thread."""
        step = Step(self, warp, registers, mask)
        if self.guard:
            step.mask = warp.narrowed(mask, self.guard.read(step, PRED)[0])
        return None if step.mask is None else step


@cache
def _unset(dtype, width):
    bits = np.full((1, width * dtype.itemsize), POISON, np.uint8)
    return bits.astype(bool) if dtype == PRED else bits.view(dtype)


class Block:
    def __init__(self, text, outputs, inputs):
        self._instructions, self._declared, self._given = [], [], outputs + inputs
        self._targets = {}  # for each branch's place, its label's
        scopes = [{f"${at}": Slot(at, at < outputs) for at in range(self._given)}]
        labels, branches = [{}], []
        text = re.sub(r"//.*|\\t", " ", text.replace("//sm_90a ", "").replace("\\n", "\n")).rstrip()
        end = 0
        while end < len(text):
            if not (found := _STATEMENT.match(text, end)):
                raise Fault(f"cannot parse `{text[end:]}`")
            end = found.end()
            if found["brace"]:
                scopes = [*scopes, dict(scopes[-1])] if found["brace"] == "{" else scopes[:-1]
                labels = [*labels, {}] if found["brace"] == "{" else labels[:-1]
            elif found["label"]:
                labels[-1][found["label"]] = len(self._instructions)
            elif found["text"].startswith(".reg"):
                self._declare(found["text"], scopes[-1])
            else:
                self._instructions.append(Instruction(found["text"].strip(), scopes[-1]))
                if label := self._instructions[-1].label:
                    branches.append((len(self._instructions) - 1, label, labels))
        for at, label, visible in branches:
            self._targets[at] = next(scope[label] for scope in reversed(visible) if label in scope)
        opcodes = [instruction.opcode for instruction in self._instructions]
        self.needs_warps = not all(opcode.is_threadwise for opcode in opcodes)
        self.may_wait = bool(branches) or any(opcode.may_wait for opcode in opcodes)

    def _declare(self, text, scope):
        kind, names = re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", text, re.DOTALL).groups()
        for name, count in re.findall(r"([\w%]+)(?:<(\d+)>)?", names):
            for each in [f"{name}{at}" for at in range(int(count))] if count else [name]:
                scope[each] = Slot(self._given + len(self._declared), True)
                self._declared.append(TYPES[kind])

    def run(self, warp, registers, mask):
        """For a block that neither waits nor branches."""
        for dtype in self._declared:
            registers.append(Register(_unset(dtype, warp.width)))
        try:
            for instruction in self._instructions:
                if step := instruction.step(warp, registers, mask):
                    instruction.opcode.function(step)
        except Fault as fault:
            raise Fault(f"`{instruction.text}`: {fault}") from None

    def resume(self, warp, registers, mask):
        """Where threads part at a branch, those that are furthest behind go first."""
        registers += [Register(_unset(dtype, warp.width)) for dtype in self._declared]
        places = {0: mask}
        while (at := min(places)) < len(self._instructions):
            instruction, mask = self._instructions[at], places.pop(at)
            moves = [(at + 1, mask)]
            try:
                if step := instruction.step(warp, registers, mask):
                    for reason in instruction.opcode.function(step) or ():
                        yield f"`{instruction.text}`: {reason}"
                    if instruction.label:
                        moves = [(self._targets[at], step.mask), (at + 1, warp.narrowed(mask, ~step.mask))]
            except Fault as fault:
                raise Fault(f"`{instruction.text}`: {fault}") from None
            for place, threads in moves:
                if threads is not None:
                    places[place] = (
                        warp.narrowed(places[place] | threads, True) if place in places else threads
                    )


parsed = cache(Block)
