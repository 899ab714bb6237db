#pragma once

#include "core/file_system.h"

// Operations that are built from several calls of a FileSystem.
namespace zrun {

// Whether both paths lead to the same folder, through any links. False if either is missing.
bool is_same_folder(const Path& first, const Path& second);
// The sorted relative paths of all files under `folder`. It follows links, but enters each folder only once.
std::vector<std::string> files_under(const Path& folder);

// The first `bytes` of a file, or all of a shorter file.
std::string read_head(const File& file, int64_t bytes);
// Throws an InputError if `head`, the start of the file at `path`, shows that it is a Git LFS pointer.
void refuse_lfs_pointer(std::string_view head, const Path& path);

// The free space on the disk that `folder` is on, or would be created on.
std::optional<int64_t> free_bytes_for(FileSystem& files, const Path& folder);
// Describes the shortage if that disk is known to have too little space. `purpose` is a noun, such as "the
// export".
std::optional<std::string> space_shortage(FileSystem& files, const Path& folder, int64_t needed_bytes,
                                          std::string_view purpose);
// Throws that description as a SystemError. `alternative` is advice for a user who cannot free the space.
void require_space(FileSystem& files, const Path& folder, int64_t needed_bytes, std::string_view purpose,
                   std::string_view alternative = "");

// Replaces a file atomically. The contents are first written to `draft`, which must be on the same disk.
void replace_file(FileSystem& files, const Path& path, std::string_view contents, const Path& draft);
// Renames `staged`, whose files must have been synced, to `target`. After a crash at any point, `target` is
// either missing or complete. If this throws, it has tried to move the folder back.
void publish_folder(FileSystem& files, const Path& staged, const Path& target);
// For a target that already exists, and so cannot appear atomically: moves these entries into it, and syncs
// it. Move the files from which readers start in a later call, so that they never precede the rest.
void move_entries(FileSystem& files, const Path& from, const Path& to, std::span<const std::string> names);

}  // namespace zrun
