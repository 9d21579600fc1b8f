//! Shows a file as a read-only block device. Needs the `loop` module.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::{Context, Result};

nix::ioctl_none_bad!(get_free, 0x4c82);
nix::ioctl_write_int_bad!(set_fd, 0x4c00);

/// The device keeps the file alive, so the caller may close or delete it.
#[allow(unsafe_code)]
pub fn attach(file: &File) -> Result<PathBuf> {
    let control = File::open("/dev/loop-control").context("cannot open /dev/loop-control")?;
    // SAFETY: LOOP_CTL_GET_FREE takes no argument.
    let number = unsafe { get_free(control.as_raw_fd()) }.context("no loop device is free")?;
    let path = PathBuf::from(format!("/dev/loop{number}"));
    // Being opened only for reading is what makes it read-only.
    let device = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
    // SAFETY: LOOP_SET_FD takes a descriptor by value, and both descriptors are open.
    unsafe { set_fd(device.as_raw_fd(), file.as_raw_fd()) }.context("cannot attach a loop device")?;
    Ok(path)
}
