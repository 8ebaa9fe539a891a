"""Passes with a gradient, and the training of what a schedule can learn.

`train` turns a user's examples into token ids, and gives them to a `Trainer`. For each update,
`batches` packs some examples' tokens, `gradients` differentiates their loss, and `step` adds up
those gradients and applies the optimiser, all on the devices. `folder` keeps the progress.
"""
