"""The caller's data: views and their alignment by id. The subpackage `io` reads and writes files."""
