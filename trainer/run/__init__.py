"""The run folder, through which the launcher, the ranks and later starts of a run communicate.

`folder` says where each file is, `events` reads its metrics, and `files` writes atomically. `ownership` records
what was written, with `checksums`, and is the one way to delete or replace it. `outputs` keeps such files from
being read as data, and `migrations` turns what an earlier release stored into today's types.

`locks` keeps two runs out of one folder, using `file_lock`. `stopping`, `failure` and `fallback` carry a
request to stop, the cause of a failed start, and the settings that the next start uses instead. `disk` explains
a failed write, `logs` sets up each rank's log, and `cache` is what runs share on disk. Nothing here imports torch.
"""
