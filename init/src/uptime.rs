//! The time since the kernel started, which setting the clock does not change.

use rustix::time::{ClockId, clock_gettime};

pub fn ms() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec.unsigned_abs() * 1000 + now.tv_nsec.unsigned_abs() / 1_000_000
}
