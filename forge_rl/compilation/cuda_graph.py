"""Recording a step as a CUDA graph, which is then replayed with one launch."""

import traceback
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class CannotCapture(Exception):
    """The message is the reason."""


def capture(step: Callable[[], T]) -> Callable[[], T]:
    """`step` must read and write tensors that never move. Each replay overwrites the last one's results."""
    # Lazy initialisation and autotuning cannot be recorded, so they happen first, on a side stream.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    _check_no_wait(step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()

    def replay() -> T:
        graph.replay()
        return outputs

    return replay


def _check_no_wait(step: Callable[[], object]) -> None:
    """A capture that fails leaves torch's stream and allocator in disorder. This rehearsal fails cleanly."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        in_model = [frame for frame in frames if "transformers" in frame.filename]
        in_graph = [frame for frame in frames if "_grouped_mm" in (frame.line or "")]
        if in_graph:
            raise CannotCapture("on this GPU, its experts send their token counts to the host") from error
        raise CannotCapture(f"the host waits for the GPU in {(in_model or frames)[-1].name}") from error
    finally:
        torch.cuda.set_sync_debug_mode(before)
