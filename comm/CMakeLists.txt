zrun_add_folder(comm SOURCES launcher.cpp thread_communicator.cpp USES core compute)

if(ZRUN_WITH_MPI)
  target_sources(zrun_comm PRIVATE mpi_communicator.cpp)
  target_link_libraries(zrun_comm PRIVATE MPI::MPI_CXX)
else()
  target_sources(zrun_comm PRIVATE no_mpi.cpp)
endif()
