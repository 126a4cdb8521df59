"""The run folder, through which the launcher, the ranks and later starts of a run communicate. No torch.

Start at `folder`, which says where each file is. `ownership` records what shardrun wrote, and is the only way to delete
or replace it. `migrations` converts what an earlier release stored, and `cache` is what runs share on disk.
"""
