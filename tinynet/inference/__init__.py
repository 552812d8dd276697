"""Running a network on users' arrays: input checks, prediction, and tiling of large images."""
