"""What the trainer and the generators both need to know about a transformers model.

Tensor shapes, here and in the rest of the package:

    B  sequences in a batch     T  tokens in a row or sequence     N  predicted tokens
    H  attention heads          D  width of a head                 E  hidden width        V  vocabulary
"""
