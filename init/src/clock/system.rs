//! The kernel's clock, in nanoseconds since 1970.

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use rustix::time::{ClockId, Timespec, clock_gettime, clock_settime};

pub const SECOND: i128 = 1_000_000_000;

pub fn now() -> i128 {
    let now = clock_gettime(ClockId::Realtime);
    i128::from(now.tv_sec) * SECOND + i128::from(now.tv_nsec)
}

pub fn set(time: i128) -> Result<()> {
    let time = Timespec {
        tv_sec: time.div_euclid(SECOND).try_into()?,
        tv_nsec: time.rem_euclid(SECOND).try_into()?,
    };
    clock_settime(ClockId::Realtime, time).context("cannot set the clock")
}

/// Hands `offset` to the kernel's phase-locked loop, which also learns how fast the clock runs.
///
/// This marks the clock as synchronised, and the kernel then keeps the hardware clock in step with it.
#[allow(unsafe_code)]
pub fn slew(offset: i128, poll: u8) -> Result<()> {
    // SAFETY: timex is made of integers, for which all zeros is valid.
    let mut request: libc::timex = unsafe { std::mem::zeroed() };
    request.modes = libc::ADJ_STATUS
        | libc::ADJ_NANO
        | libc::ADJ_OFFSET
        | libc::ADJ_TIMECONST
        | libc::ADJ_MAXERROR
        | libc::ADJ_ESTERROR;
    request.status = libc::STA_PLL;
    request.offset = offset.try_into()?;
    // The loop is meant to be fed every 2^(constant + 4) seconds.
    request.constant = poll.saturating_sub(4).into();
    request.maxerror = request.offset.abs() / 1000;
    request.esterror = request.maxerror;
    // SAFETY: the pointer is to a timex that lives through the call.
    Errno::result(unsafe { libc::adjtimex(&raw mut request) }).map(drop).context("cannot adjust the clock")
}
