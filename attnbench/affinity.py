"""The CPUs that this process was given."""

import ctypes
import os

import threadpoolctl

_OPENMP_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def allowed_cpus() -> set[int]:
    """Linux only. An OpenMP runtime that is told to bind its threads pins the calling thread to one CPU as it loads.

    New threads and processes inherit that. The runtime's places still name the CPUs that the process started with.
    """
    cpus = os.sched_getaffinity(0)
    if any(name in os.environ for name in _OPENMP_BINDINGS):
        for controller in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
            runtime = controller.dynlib
            for place in range(runtime.omp_get_num_places()):
                members = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, members)
                cpus.update(members)
    return cpus
