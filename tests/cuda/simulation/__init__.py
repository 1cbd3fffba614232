"""A simulated GPU, for a process that has torch's CUDA build and no driver. Importing this installs it.

CPU tensors stay real, so packing runs as it is. Every CUDA tensor is a fake one: its shape, strides and dtype
are checked, and it has no values. Inductor lowers for the card that `insert` names, and its generated code
runs, so the allocations are the compiled ones. A Triton launch is only counted, in the `ledger`.

It cannot be undone, and the compiler remembers the first card that it sees, so each test has its own process.
"""

from importlib import import_module

from tests.cuda.simulation.cards import CARDS, insert
from tests.cuda.simulation.ledger import ledger

__all__ = ["CARDS", "insert", "ledger"]

# One after the other, because the compiler copies torch.cuda's functions when it is first imported.
for part in ("driver", "tensors", "kernels"):
    import_module(f"{__name__}.{part}").install()
