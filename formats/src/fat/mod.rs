//! Writes an EFI system partition.
