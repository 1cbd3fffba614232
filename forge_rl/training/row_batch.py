"""Turns `Datum`s into one rank's rows, each with the columns of its own tokens."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from forge_rl.algorithms.datum import Datum, columns_of, completion_numbers
from forge_rl.algorithms.loss import LossInputs
from forge_rl.images import Image, locate
from forge_rl.models.routing import Routing
from forge_rl.models.tower import Appearance, run_starts
from forge_rl.records import TokenArrays
from forge_rl.system.hardware import upload
from forge_rl.training.head import Scores
from forge_rl.training.layout import Layout
from forge_rl.training.packing import PackedRow, Sharing, Tree, pack, tree_size
from forge_rl.training.row_routes import without_partial_routes


@dataclass
class RowBatch:
    """A row on the device, with what belongs to each of its N trained tokens."""

    row: PackedRow
    host_row: PackedRow
    is_blank: bool  # it only keeps this rank in step with the others, and its weights are 0
    places: Tensor  # among the trained tokens of all the data. A blank row's token lies after the last
    completion_numbers: Tensor  # counted over all the data
    # As in `LossInputs`:
    sequences: Tensor
    completions: Tensor
    columns: dict[str, Tensor]
    totals: Tensor | None = None

    def loss_inputs(self, scores: Scores) -> LossInputs:
        columns = self.columns | {
            "sampler_logprobs": self.row.sampler_logprobs,
            "among_ends": scores.among_ends,
        }
        return LossInputs(
            scores.logprobs, scores.entropy, self.sequences, self.completions, columns, self.totals
        )


@dataclass
class RowPacker:
    """Packs data into this rank's rows. The same sequences always give the same rows, whatever their columns.

    So two passes over a minibatch round alike, and a model's log-ratio to an equal one is exactly 0.
    """

    layout: Layout
    row_tokens: int
    sharing: Sharing
    keeps_pairs: bool  # in one row, where they fit one
    shorter: tuple[int, ...] = ()  # the other lengths that a row may have
    has_images: bool = False
    balances: bool = False  # the experts' load, for which a sequence's last token is read too
    routing: Routing | None = None  # with router replay

    def batches(self, data: Sequence[Datum]) -> list[RowBatch]:
        """Return this rank's rows. Every rank gets equally many."""
        layout = self.layout
        if self.routing is not None:
            data = without_partial_routes(data, self.routing)
        settings = self.sharing, layout.rank, layout.ranks, self.keeps_pairs, self.shorter, self.routing
        rows = pack(self._trees(data), self.row_tokens, *settings)
        starts = torch.tensor([0, *(datum.tokens.sampled for datum in data)]).cumsum(0)
        numbers = torch.tensor(completion_numbers(data))
        # The last value is for blank rows.
        columns = {name: pad(torch.from_numpy(column), (0, 1)) for name, column in columns_of(data).items()}
        on_device = partial(upload, device=layout.device)
        images = {image for datum in data for image in datum.images}
        batches = []
        for packed in rows:
            row = self.blank_rows()[-1] if packed is None else self._completed(packed, images)
            _, sequences, lengths = row.samples.unique_consecutive(return_inverse=True, return_counts=True)
            within_sequence = torch.arange(len(sequences)) - (lengths.cumsum(0) - lengths)[sequences]
            places = starts[-1:] if packed is None else starts[row.samples] + within_sequence
            batch = RowBatch(
                row.to(layout.device),
                host_row=row,
                is_blank=packed is None,
                places=on_device(places),
                completion_numbers=on_device(numbers[row.samples]),
                sequences=on_device(sequences),
                completions=on_device(numbers[row.samples].unique(return_inverse=True)[1]),
                columns={name: on_device(column[places]) for name, column in columns.items()},
            )
            batches.append(batch)
        return batches

    def blank_rows(self) -> list[PackedRow]:
        """Return a row of each length, the longest first, with one trained token, on the host."""
        tree = Tree((0,), {0: TokenArrays.sampled_by(0, [0], [0.0])})
        rows = [pack([tree], length, routing=self.routing)[0] for length in (self.row_tokens, *self.shorter)]
        return [self._completed(row._replace(counts=0 * row.counts), ()) for row in rows if row is not None]

    def may_split_completions(self, data: Sequence[Datum]) -> bool:
        """Whether the sequences of one pair or episode may lie in several rows. All ranks answer alike."""
        if self.keeps_pairs and self.sharing == "prompts":
            return max(map(tree_size, self._trees(data))) > self.row_tokens
        return len(set(completion_numbers(data))) < len(data)

    def _completed(self, row: PackedRow, images: Collection[Image]) -> PackedRow:
        """Add the row's images, and this rank's targets."""
        if self.has_images:
            found = locate(row.tokens.tolist(), images)
            shown = tuple(Appearance(image, offsets, int(row.ends[offsets[-1]])) for image, offsets in found)
            row = row._replace(images=shown, starts=torch.from_numpy(run_starts(row.tokens)).int())
        return self.layout.context.with_own_targets(row) if self.layout.context else row

    def _trees(self, data: Sequence[Datum]) -> list[Tree]:
        trees: dict[tuple[int, tuple[int, ...]], Tree] = {}
        for index, datum in enumerate(data):
            # A row leaves out a branch's last token, so the data's last is read only if another follows it.
            tokens = datum.tokens + TokenArrays.context([0]) if self.balances else datum.tokens
            tree = trees.setdefault((datum.group, datum.prompt), Tree(datum.prompt, {}, datum.prompt_routes))
            tree.branches[index] = tokens
        return list(trees.values())
