"""Other tools' job files, read as shardrun jobs."""
