"""The loops of a cubin's machine code, as counts of their instructions."""

import re
import subprocess
import tempfile
from collections import Counter

import triton

_LABEL = re.compile(r"(\.L_x_\d+):")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([\w.]+)(.*)")


def loops(cubin):
    """A Counter for each backward branch, in order. Opcodes lose their modifiers, but for those of WARPGROUP."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    opcodes, labels, found = [], {}, []
    for line in text.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.match(line):
            parts, operands = instruction[1].split("."), instruction[2]
            opcodes.append(".".join(parts[:2]) if parts[0] == "WARPGROUP" else parts[0])
            target = re.search(r"\.L_x_\d+", operands)
            if parts[0] == "BRA" and target and target[0] in labels:
                found.append(Counter(opcodes[labels[target[0]] :]))
    return [loop for loop in found if not loop["EXIT"]]  # A retry of a wait branches back from past the end.
