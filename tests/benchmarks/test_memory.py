import torch

from benchmarks.workers.memory import kept_for_backward, peak_allocated


def test_the_peak_is_of_what_is_alive_at_once():
    def work():
        for _ in range(3):
            pair = torch.empty(1000), torch.empty(500)
            del pair

    assert peak_allocated(work, "cpu") == 6000


def test_kept_bytes_count_a_storage_once_and_neither_weights_nor_earlier_rows():
    weight = torch.ones(1000, requires_grad=True)

    def work():
        for _ in range(3):
            hidden = weight.sin()
            (hidden * hidden).exp().sum().backward()

    assert kept_for_backward(work, [weight]) == 8000
