"""What any long job needs of its machine: safe writing of files, threads, memory, progress and logging."""
