//! Keeps init's heap small. Left alone, the C library would hold the boot's peak for as long as the node runs.

use std::time::Duration;

use anyhow::Result;
use nix::libc;

const TRIM_INTERVAL: Duration = Duration::from_secs(15);

/// Otherwise each thread that loads a driver leaves a heap of its own behind. Call it before there are threads.
#[allow(unsafe_code)]
pub fn share_one() {
    // SAFETY: it only sets a number in the allocator, and no other thread is allocating.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Gives free pages back to the kernel.
#[allow(unsafe_code)]
pub async fn trim() -> Result<()> {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        // SAFETY: it takes the allocator's lock, and touches only memory that is free.
        unsafe { libc::malloc_trim(0) };
    }
}
