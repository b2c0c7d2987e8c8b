# One node with a process for each GPU. Pass --num_processes for another count.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
main_process_ip: 127.0.0.1
