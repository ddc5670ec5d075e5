"""Other projects' attention kernels, each on its best path. A library is imported only when its kernel is planned."""
