"""The trainer: the code that runs in each rank's process. Start reading at `engine`."""
