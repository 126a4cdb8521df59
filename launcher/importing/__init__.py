"""`shardrun import`: converts other tools' job files to shardrun jobs.

`conversion` recognizes the tool and runs its module: `axolotl`, `llamafactory` or `trl`. Each fills in a
`translation.Translation`. They share `trainer_arguments` for Transformers' keys, `adapters` for LoRA's keys, and
`objectives` for preference and reward training. `trl_trainers` finds which trainer a TRL file is for.
"""
