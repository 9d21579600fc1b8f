//! Mounts the host's folders.
//!
//! A share shows to the whole node if its mount point is there or can be made. The root is read-only, so for
//! any other the command gets a view of its own: the root, with the missing folders laid over it.

use std::ffi::CString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ashlar_formats::job::Share;
use rustix::mount::{
    MountFlags, MountPropagationFlags, mount, mount_bind, mount_bind_recursive, mount_change, mount_remount,
};

const FOLDER: &str = "/run/ashlar/job";

/// Gives the command's root.
pub fn mount_all(shares: &[Share], has_command: bool) -> Result<PathBuf> {
    // Outer folders first, or they would hide those inside.
    let mut shares: Vec<_> = shares.iter().collect();
    shares.sort_by_key(|share| Path::new(&share.path).components().count());
    let mut root = PathBuf::from("/");
    for share in shares {
        let source = Path::new(FOLDER).join(&share.tag);
        fs::create_dir_all(&source)?;
        let flags =
            MountFlags::NODEV | if share.read_only { MountFlags::RDONLY } else { MountFlags::empty() };
        // Without cache=mmap no file in the share could be mapped for writing.
        mount(&*share.tag, &source, "9p", flags, c"trans=virtio,version=9p2000.L,msize=512000,cache=mmap")
            .with_context(|| format!("cannot mount the share for {}", share.path))?;
        let target = |root: &Path| root.join(share.path.trim_start_matches('/'));
        if root == Path::new("/") && fs::create_dir_all(target(&root)).is_err() {
            ensure!(
                has_command,
                "the image has no folder {}; share to one that it has, or to one under /var or /run",
                share.path
            );
            root = writable_view().context("cannot make a mount point on the read-only root")?;
        }
        let bound = fs::create_dir_all(target(&root)).and_then(|()| Ok(mount_bind(&source, target(&root))?));
        bound.with_context(|| format!("cannot mount a share at {}", share.path))?;
    }
    if root != Path::new("/") {
        mount_remount(&root, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(root)
}

fn writable_view() -> Result<PathBuf> {
    let [view, upper, work] = ["root", "upper", "work"].map(|name| Path::new(FOLDER).join(name));
    [&view, &upper, &work].into_iter().try_for_each(fs::create_dir_all)?;
    let options =
        CString::new(format!("lowerdir=/,upperdir={},workdir={}", upper.display(), work.display()))?;
    mount("overlay", &view, "overlay", MountFlags::NODEV, &*options)?;
    // Or binding /run would put the view inside itself.
    mount_change(&view, MountPropagationFlags::UNBINDABLE)?;
    let table = fs::read_to_string("/proc/self/mounts")?;
    let mounted: Vec<_> = table
        .lines()
        .filter_map(|line| line.split(' ').nth(1))
        .filter(|at| *at != "/")
        .map(|at| at.replace("\\040", " "))
        .collect();
    let is_outermost =
        |at: &&String| !mounted.iter().any(|other| other != *at && Path::new(at).starts_with(other));
    for at in mounted.iter().filter(is_outermost) {
        mount_bind_recursive(at, view.join(&at[1..])).with_context(|| format!("cannot bind {at}"))?;
    }
    Ok(view)
}
