from shardrun.launcher.cli import main

main()
