//! Lets services' timers be late on a CPU that QEMU emulates.
//!
//! Go's runtime wakes every 20 µs to look for threads in long system calls, and hands their work to others. Under
//! emulation every call is long, and each wake-up costs more than the sleep, so a Go program spends half its time so.

use std::arch::x86_64::__cpuid;
use std::num::NonZeroU64;

const HYPERVISOR_LEAF: u32 = 0x4000_0000;
/// One tick of the kernel's.
const SLACK_NS: u64 = 4_000_000;

pub fn relax_if_emulated() {
    let name = __cpuid(HYPERVISOR_LEAF);
    if [name.ebx, name.ecx, name.edx].map(u32::to_le_bytes).as_flattened() == b"TCGTCGTCGTCG" {
        let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(SLACK_NS));
    }
}
