"""A simulated NVIDIA card, whose memory is the host's and whose kernels run in Triton's interpreter.

    from card import blocks
    from card.device import Card

    with Card(blocks.USUAL_CARDS[blocks.flux]) as card:
        block = blocks.flux()
        results, counts = card.run(card.load(block), block.tensors)
        expected, eagers_counts = card.run(block.eager, block.tensors)

`card.build` and `card.load` also take any other `blocks.Block`, and `card.counting()` counts any code.
"""
