//! The kernel's file systems, and the move from the initramfs to the root.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{
    MountFlags, MountPropagationFlags, mount, mount_bind_recursive, mount_change, mount_move,
};

use crate::node::STUB_FILES;

const NEW_ROOT: &str = "/sysroot";
const NO_PRIVILEGE: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const NO_PROGRAMS: MountFlags = NO_PRIVILEGE.union(MountFlags::NOEXEC);

fn mount_new(kind: &str, at: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    let _ = fs::create_dir(at);
    mount(kind, at, kind, flags, options).with_context(|| format!("cannot mount {kind} at {at}"))
}

pub fn kernel_file_systems() -> Result<()> {
    rustix::process::umask(0o022.into());
    mount_new("devtmpfs", "/dev", MountFlags::NOSUID, c"mode=0755")?;
    mount_new("proc", "/proc", NO_PROGRAMS, c"")?;
    mount_new("sysfs", "/sys", NO_PROGRAMS, c"")?;
    mount_new("tmpfs", "/run", NO_PRIVILEGE, c"mode=0755,size=20%")?;
    mount_new("tmpfs", "/dev/shm", NO_PRIVILEGE, c"mode=1777,size=25%")?;
    mount_new("devpts", "/dev/pts", MountFlags::NOSUID | MountFlags::NOEXEC, c"mode=0620,ptmxmode=0666")?;
    mount_new("cgroup2", "/sys/fs/cgroup", NO_PROGRAMS, c"nsdelegate,memory_recursiveprot")?;
    for (link, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{link}"))?;
    }
    Ok(fs::create_dir_all("/run/ashlar/etc")?)
}

pub fn firmware_variables() -> Result<()> {
    mount_new("efivarfs", crate::efi::FOLDER, NO_PROGRAMS, c"")
}

/// Makes the file system on `device` the root of every thread, and frees the initramfs.
pub fn switch_root(device: &Path) -> Result<()> {
    fs::create_dir(NEW_ROOT)?;
    mount(device, NEW_ROOT, "erofs", MountFlags::RDONLY | MountFlags::NODEV, None)
        .context("cannot mount it")?;
    keep_stub_files().context("cannot keep the boot stub's files")?;
    // Bound rather than moved: threads that are loading drivers must never find them missing.
    for folder in ["/dev", "/proc", "/sys", "/run"] {
        mount_bind_recursive(folder, format!("{NEW_ROOT}{folder}"))
            .with_context(|| format!("cannot bind {folder}"))?;
    }
    let initramfs = File::open("/")?;
    rustix::process::chdir(NEW_ROOT)?;
    mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    mount_new("tmpfs", "/tmp", NO_PRIVILEGE, c"mode=1777,size=25%")?;
    // So that what is mounted later shows in the mount namespaces of services that make their own.
    mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;
    for folder in ["usr", "kernel", ".extra"] {
        let _ = fs::remove_dir_all(format!("/proc/self/fd/{}/{folder}", initramfs.as_raw_fd()));
    }
    Ok(())
}

/// Takes only the two files that come from the signed UKI. The stub puts unsigned ones from the ESP there too.
fn keep_stub_files() -> Result<()> {
    fs::create_dir_all(STUB_FILES)?;
    for name in ["tpm2-pcr-signature.json", "tpm2-pcr-public-key.pem"] {
        let file = Path::new("/.extra").join(name);
        if file.exists() {
            fs::copy(file, Path::new(STUB_FILES).join(name))?;
        }
    }
    Ok(())
}
