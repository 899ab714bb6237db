add_subdirectory(xet)

zrun_add_folder(hub_upload
  SOURCES known_digests.cpp pull.cpp repo_cache.cpp storage.cpp transfer_display.cpp
          upload.cpp api/digests.cpp api/hub_session.cpp api/login.cpp api/names.cpp api/patterns.cpp
          api/progress_tracker.cpp api/replies.cpp api/repo.cpp api/settings.cpp down/downloads.cpp
          filters/credentials.cpp filters/gitignore.cpp net/connection_pool.cpp
          net/curl_request.cpp net/http_client.cpp net/straggler_detector.cpp net/tasks.cpp net/url.cpp
          self_test/checks.cpp self_test/self_test.cpp up/access.cpp up/chunk_index.cpp up/commit.cpp
          up/commit_body.cpp up/commit_limits.cpp up/journal.cpp up/large_files.cpp up/lfs_batch.cpp
          up/lfs_transport.cpp up/preupload.cpp up/record_log.cpp up/selection.cpp up/shared_xorbs.cpp
          up/source_file.cpp up/xet_store.cpp up/xet_transport.cpp up/xorb_writer.cpp
  USES core proto xet
  PRIVATE Boost::headers OpenSSL::Crypto PkgConfig::curl)
zrun_compile_in_groups(zrun_hub_upload FOLDERS . api down filters net self_test up)
