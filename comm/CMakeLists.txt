zrun_add_folder(comm
  SOURCES call_ledger.cpp communicator.cpp control_coordinator.cpp control_member.cpp control_plane.cpp
    every_rank.cpp frame_server.cpp hosts.cpp launcher.cpp rendezvous.cpp shared_memory.cpp
    thread_communicator.cpp transfer.cpp watched_job.cpp
  USES core compute proto
  PRIVATE Boost::headers)

if(ZRUN_WITH_MPI)
  zrun_add_module(mpi mpi_communicator.cpp transfer.cpp)
  target_link_libraries(zrun_mpi PRIVATE MPI::MPI_CXX)
  if(ZRUN_WITH_PYTHON)
    zrun_install(TARGETS zrun_mpi LIBRARY DESTINATION zrun COMPONENT python EXCLUDE_FROM_ALL)
  endif()

  # The soname of this MPI, by which the loader recognizes it in a process.
  set(mpi_library ${MPI_CXX_LIBRARIES})
  list(FILTER mpi_library INCLUDE REGEX "/libmpi[^/]*\\.so")
  if(mpi_library)
    list(GET mpi_library 0 mpi_library)
    file(REAL_PATH ${mpi_library} mpi_library)
    string(REGEX REPLACE ".*/([^/]*\\.so(\\.[0-9]+)?)[^/]*$" "\\1" mpi_library ${mpi_library})
  endif()

  target_sources(zrun_comm PRIVATE mpi_loader.cpp)
  target_compile_definitions(zrun_comm PRIVATE
    ZRUN_MPI_FILE="$<TARGET_FILE:zrun_mpi>" ZRUN_MPI_LIBRARY="${mpi_library}")
  add_dependencies(zrun_comm zrun_mpi)
else()
  target_sources(zrun_comm PRIVATE no_mpi.cpp)
endif()

if(ZRUN_NCCL_FOUND)
  target_sources(zrun_comm PRIVATE nccl_communicator.cpp)
  target_link_libraries(zrun_comm PRIVATE zrun_cuda_headers)
else()
  target_sources(zrun_comm PRIVATE no_nccl.cpp)
endif()

# The tests replace the NCCL file with a build of their own.
zrun_compile_in_groups(zrun_comm FOLDERS . EXCEPT mpi_communicator.cpp nccl_communicator.cpp no_nccl.cpp)
