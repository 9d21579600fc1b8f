//! Disks: the partition table, what a disk is, and rules that choose one.
