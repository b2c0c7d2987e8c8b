# One process: on the first visible GPU, or on the CPU if there is none.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
