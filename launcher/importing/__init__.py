"""`shardrun import`: converting other tools' job files to shardrun jobs.

`conversion` recognizes the tool and runs its module: `axolotl`, `llamafactory` or `trl`. Each fills in a
`translation.Translation`, using `trainer_arguments` for the keys that the tools share, `adapters` for LoRA's, and
`objectives` for those of preference and reward training. `trl_trainers` tells which trainer a TRL file is for.
"""
