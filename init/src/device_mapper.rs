//! Device-mapper devices of one target each, through the ioctls of linux/dm-ioctl.h.
//!
//! These calls block, and need the `dm-mod` module and the target's own.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nix::libc;
use zeroize::Zeroizing;

/// The sizes of `struct dm_ioctl` and `struct dm_target_spec`.
const HEADER: usize = 312;
const TARGET_SPEC: usize = 40;

const DEV_CREATE: u8 = 3;
const DEV_REMOVE: u8 = 4;
/// Without the suspend flag, this puts the loaded table to use.
const DEV_SUSPEND: u8 = 6;
const TABLE_LOAD: u8 = 9;
const TABLE_CLEAR: u8 = 10;

const READ_ONLY: u32 = 1;
/// A file system need not be frozen while its device gets a table for the same bytes.
const SKIP_LOCKFS: u32 = 1 << 10;
/// Has the kernel wipe its copies of the request, which may hold a key.
const SECURE_DATA: u32 = 1 << 15;

pub struct Target<'a> {
    /// "verity", "crypt", "linear".
    pub kind: &'a str,
    /// In bytes.
    pub size: u64,
    pub parameters: &'a str,
    pub read_only: bool,
}

/// Makes a device and returns its node. Nothing is left behind on failure.
pub fn create(name: &str, target: &Target) -> Result<PathBuf> {
    let device = call(DEV_CREATE, name, None).with_context(|| format!("cannot make the device {name}"))?;
    if let Err(error) = call(TABLE_LOAD, name, Some(target)).and_then(|_| call(DEV_SUSPEND, name, None)) {
        let _ = remove(name);
        return Err(error.context(format!("the kernel refused the {} device {name}", target.kind)));
    }
    Ok(format!("/dev/dm-{}", rustix::fs::minor(device)).into())
}

/// Gives a device that is in use another target with the same contents. Requests wait meanwhile.
pub fn replace(name: &str, target: &Target) -> Result<()> {
    let replaced = call(TABLE_LOAD, name, Some(target)).and_then(|_| call(DEV_SUSPEND, name, None));
    if replaced.is_err() {
        let _ = call(TABLE_CLEAR, name, None).and_then(|_| call(DEV_SUSPEND, name, None));
    }
    replaced
        .map(drop)
        .with_context(|| format!("the kernel refused to move the {} device {name}", target.kind))
}

pub fn remove(name: &str) -> Result<()> {
    call(DEV_REMOVE, name, None).map(drop).with_context(|| format!("cannot remove the device {name}"))
}

/// Returns the device's number.
fn call(command: u8, name: &str, target: Option<&Target>) -> Result<u64> {
    ensure!(name.len() < 128 && target.is_none_or(|target| target.kind.len() < 16), "the name is too long");
    let size =
        HEADER + target.map_or(0, |target| (TARGET_SPEC + target.parameters.len() + 1).next_multiple_of(8));
    let mut request = Zeroizing::new(vec![0u8; size]);
    let mut put = |offset: usize, bytes: &[u8]| request[offset..][..bytes.len()].copy_from_slice(bytes);
    put(0, &4u32.to_ne_bytes()); // interface version 4.0.0
    put(12, &u32::try_from(size)?.to_ne_bytes());
    put(16, &u32::try_from(HEADER)?.to_ne_bytes());
    put(48, name.as_bytes());
    if command == DEV_SUSPEND {
        put(28, &SKIP_LOCKFS.to_ne_bytes());
    }
    if let Some(target) = target {
        put(20, &1u32.to_ne_bytes()); // the number of targets
        put(28, &(SECURE_DATA | if target.read_only { READ_ONLY } else { 0 }).to_ne_bytes());
        put(HEADER + 8, &(target.size / 512).to_ne_bytes());
        put(HEADER + 24, target.kind.as_bytes());
        put(HEADER + TARGET_SPEC, target.parameters.as_bytes());
    }
    let control = File::options().read(true).write(true).open("/dev/mapper/control")?;
    let code = nix::request_code_readwrite!(0xfd, command, HEADER);
    #[allow(unsafe_code)]
    // SAFETY: the kernel reads and writes at most the size given at offset 12, which is the buffer's.
    nix::errno::Errno::result(unsafe { libc::ioctl(control.as_raw_fd(), code, request.as_mut_ptr()) })?;
    Ok(u64::from_ne_bytes(request[40..48].try_into()?))
}
