"""The stages of `scripts/gpu`.

`__main__` runs them in order. Each of `correctness`, `speed`, `memory` and `profiling` has functions that
take a `Stage`, through which they run commands and write their table. `sizes` says what they train, and
`inputs` writes those models and rows. Only child processes use the GPU, so each finds it empty.
"""
