//! How much etcd may hold.
//!
//! Past its own limit etcd takes no write at all, not even the one that would raise a quota. So that limit follows
//! the disk, and Kubernetes is stopped well short of it, at the cluster's quota.

use std::io;
use std::path::Path;

use ashlar_formats::cluster::QUOTAS;

/// The limit on etcd's file. `founded_with` is the cluster's first quota, or 0.
///
/// Defragmenting needs room for a second copy.
pub fn file_limit(folder: &Path, founded_with: u64) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    let by_disk = (disk.f_blocks * disk.f_frsize / 4).min(*QUOTAS.end());
    Ok(by_disk.max(founded_with) / 4 * 5)
}

/// The highest quota that leaves room below `file_limit`.
pub fn highest(file_limit: u64) -> u64 {
    file_limit / 5 * 4
}

/// The quota in force.
pub fn current(file_limit: u64, founded_with: u64, set: Option<u64>) -> u64 {
    set.or(Some(founded_with).filter(|quota| *quota != 0)).unwrap_or(u64::MAX).min(highest(file_limit))
}
