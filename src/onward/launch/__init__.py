"""Starting the ranks of a run. Nothing here loads torch unless it must."""
