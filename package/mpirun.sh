#!/bin/sh
# The archive's mpirun: tells Open MPI where it has been unpacked, and sets defaults for training.
mpi=$(dirname "$(dirname "$(readlink -f "$0")")")/libexec/mpi
export OPAL_PREFIX="$mpi" PMIX_PREFIX="$mpi" PRTE_PREFIX="$mpi" OMPI_PRTERUN="$mpi/bin/prterun"
# Rented machines are mostly containers that run as root.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
# Allow more ranks than cores, and let each rank use its share of them instead of one.
export PRTE_MCA_rmaps_default_mapping_policy="${PRTE_MCA_rmaps_default_mapping_policy:-:oversubscribe}"
export PRTE_MCA_hwloc_default_binding_policy="${PRTE_MCA_hwloc_default_binding_policy:-none}"
exec "$mpi/bin/mpirun" "$@"
