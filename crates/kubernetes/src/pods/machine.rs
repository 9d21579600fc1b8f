//! Makes the machine what pods and common add-ons expect of a node.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{mount_bind, mount_bind_recursive};
use serde::{Deserialize, Serialize};

use super::{CGROUPS, entries};
use crate::network::{CNI_CONFIGS, LEASES};
use crate::{COMMAND_LIMIT, command, read_json, replace};

pub const NEEDS_FILE: &str = "needs.json";
/// Outside containerd's own cgroup, all of which dies with it.
pub const SHIM_CGROUP: &str = "pod-shims";
/// What /opt/cni/bin links to.
pub const CNI_PROGRAMS: &str = "/var/lib/cni/bin";
/// What /usr/libexec/kubernetes links to.
pub const LIBEXEC: &str = "/var/lib/kubelet/libexec";
pub const OPT: &str = "/opt";
const WRITABLE_OPT: &str = "/var/lib/kubelet/opt";
const OWN_CNI_PROGRAMS: &str = "/usr/lib/cni";
/// What /etc/machine-id links to.
const MACHINE_ID: &str = "/run/ashlar/etc/machine-id";
/// The least that 250 pods need.
const LIMITS: [(&str, u64); 8] = [
    ("fs.inotify.max_user_instances", 8192),
    ("fs.inotify.max_user_watches", 1 << 19),
    ("fs.aio-max-nr", 1 << 20),
    ("kernel.pid_max", 1 << 22),
    ("vm.max_map_count", 1 << 20),
    ("net.ipv4.neigh.default.gc_thresh3", 16384),
    ("net.ipv4.neigh.default.gc_thresh2", 8192),
    ("net.ipv4.neigh.default.gc_thresh1", 1024),
];

#[derive(Serialize, Deserialize)]
pub struct Needs {
    /// For /etc/machine-id.
    pub id: String,
    /// Those that the node's config sets, which stay as it says.
    pub own_sysctls: Vec<String>,
}

fn raise_limits(own: &[String]) -> Result<()> {
    for (name, least) in
        LIMITS.iter().filter(|(name, _)| own.iter().all(|own| own.replace('/', ".") != *name))
    {
        let path = format!("/proc/sys/{}", name.replace('.', "/"));
        if fs::read_to_string(&path).is_ok_and(|now| now.trim().parse().is_ok_and(|now: u64| now < *least)) {
            fs::write(&path, least.to_string()).with_context(|| format!("cannot set {name}"))?;
        }
    }
    Ok(())
}

/// Lets pods make folders in /opt. What the image has there stays, and stays read-only.
fn open_opt() -> Result<()> {
    if fs::metadata(OPT)?.dev() != fs::metadata("/")?.dev() {
        return Ok(());
    }
    for own in entries(OPT) {
        let copy = Path::new(WRITABLE_OPT).join(own.file_name().unwrap_or_default());
        let _ = fs::remove_file(&copy).or_else(|_| fs::remove_dir(&copy));
        match fs::read_link(&own) {
            Ok(target) => symlink(target, &copy)?,
            Err(_) => {
                if own.is_dir() {
                    fs::create_dir_all(&copy)?
                } else {
                    fs::write(&copy, "")?
                }
                mount_bind(&own, &copy)?;
            }
        }
    }
    Ok(mount_bind_recursive(WRITABLE_OPT, OPT)?)
}

pub async fn prepare() -> Result<()> {
    let needs: Needs = read_json(NEEDS_FILE)?;
    let shims = format!("{CGROUPS}/{SHIM_CGROUP}");
    [&shims, CNI_CONFIGS, CNI_PROGRAMS, LIBEXEC, WRITABLE_OPT, LEASES]
        .into_iter()
        .try_for_each(fs::create_dir_all)?;
    for program in entries(OWN_CNI_PROGRAMS) {
        // Another CNI may have put its own there.
        let _ = symlink(&program, Path::new(CNI_PROGRAMS).join(program.file_name().unwrap_or_default()));
    }
    // Addresses go on in turn after a reboot, or other nodes would take a new pod for the old one that had its address.
    let _ = symlink("/var/lib/cni/last-address", Path::new(LEASES).join("last_reserved_ip.0"));
    replace(Path::new(MACHINE_ID), &format!("{}\n", needs.id))?;
    // Most pods run without these.
    let mut outcomes =
        vec![raise_limits(&needs.own_sysctls), open_opt().context("cannot make /opt writable")];
    for (module, device) in [("loop", "/dev/loop-control"), ("tun", "/dev/net/tun")] {
        if !Path::new(device).exists() {
            outcomes
                .push(command(&["/sbin/modprobe", "-q", "--", module], "", COMMAND_LIMIT).await.map(drop));
        }
    }
    outcomes.into_iter().filter_map(Result::err).for_each(|error| log::warn!("{error:#}"));
    Ok(())
}
