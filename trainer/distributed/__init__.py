"""Starting the ranks, communicating between them, and detecting their failures.

`device_check` confirms that the rank's device works, and `cuda_support` explains why if it does not. `joining`
forms the process group, over the interface that `network` picks. `ranks` has the small collectives that the
engine uses. `watchdog` ends a rank whose peers have died or hang, and reads the `flight_recorder` to say where; its
`alarm` tells the other nodes. `seeding` derives seeds that do not depend on the number of ranks.
"""
