add_subdirectory(xet)

zrun_add_folder(hub_upload
  SOURCES known_digests.cpp public_upload.cpp repo_cache.cpp pull.cpp snapshot.cpp transfer_display.cpp
          self_test/findings.cpp self_test/lfs_checks.cpp self_test/self_test.cpp self_test/xet_checks.cpp
          storage.cpp tree_cache.cpp upload.cpp
          choice/checkpoint_digests.cpp choice/credentials.cpp choice/gitignore.cpp
          api/digests.cpp api/link.cpp api/login.cpp api/names.cpp api/patterns.cpp api/progress_board.cpp
          api/replies.cpp api/repo.cpp api/retry.cpp api/settings.cpp
          down/downloads.cpp down/file_download.cpp down/pulled_files.cpp
          net/connection_pool.cpp net/exchange.cpp net/http_client.cpp net/pace.cpp net/tasks.cpp net/url.cpp
          up/access.cpp up/buffer_pool.cpp up/checked_reader.cpp up/commit.cpp up/commit_body.cpp
          up/chunk_index.cpp up/commit_limits.cpp up/shared_xorbs.cpp up/xorb_writer.cpp
          up/dry_run.cpp up/journal.cpp up/large_files.cpp up/lfs_batch.cpp up/lfs_transport.cpp up/preupload.cpp
          up/record_log.cpp up/selection.cpp up/source_file.cpp up/xet_store.cpp up/xet_transport.cpp
  USES core proto xet
  PRIVATE Boost::headers OpenSSL::Crypto PkgConfig::curl)
zrun_compile_in_groups(zrun_hub_upload FOLDERS . api choice down net self_test up)
