"""The chunk size of the output head. It is apart from `head` so that the memory model can use it without torch."""


def loss_chunk_labels(vocabulary: int, device_kind: str, fused: bool) -> int:
    """How many labels one chunk of logits, (chunk, vocabulary), holds: enough for an efficient matrix product.

    A fused loss kernel needs no fp32 copy of the logits, so on a GPU it takes twice as many.
    """
    return max(64, 2**24 // vocabulary) if device_kind == "cpu" else max(256, 2 ** (27 + fused) // vocabulary)


DIVERGENCE_COPIES = 8
"""How many fp32 copies of a chunk of logits are alive while the divergence between two models is taken."""


def divergence_chunk_labels(vocabulary: int, device_kind: str) -> int:
    """How many labels one chunk holds where a student's and a teacher's logits are compared."""
    return loss_chunk_labels(vocabulary, device_kind, fused=False) // 4
