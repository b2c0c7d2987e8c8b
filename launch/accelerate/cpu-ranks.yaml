# DDP over gloo. MULTI_GPU is Accelerate's only launcher that starts several processes without MPI.
# On a machine that has GPUs, set ACCELERATE_USE_CPU=true as well.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
