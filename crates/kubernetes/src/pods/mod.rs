//! What pods stand on. They outlive containerd and the kubelet, so it takes a service of its own to stop them.

pub mod containerd;
mod dbus;
pub mod gvisor;
pub mod images;
pub mod machine;
pub mod shutdown;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use self::machine::SHIM_CGROUP;
use crate::volumes;

const CGROUPS: &str = "/sys/fs/cgroup";
/// Has a folder for each container and sandbox.
pub const TASKS: &str = "/run/containerd/io.containerd.runtime.v2.task/k8s.io";
const GRACE: Duration = Duration::from_secs(30);

pub fn entries(folder: &str) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The first process of a running container. A sandbox holds its pod's namespaces, and goes last.
fn container(task: PathBuf) -> Option<Pid> {
    let config: serde_json::Value = serde_json::from_slice(&fs::read(task.join("config.json")).ok()?).ok()?;
    let pid: i32 = fs::read_to_string(task.join("init.pid")).ok()?.trim().parse().ok()?;
    // The number may be another process's by now.
    let is_in_pod = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?.contains("/kubepods");
    Pid::from_raw(pid)
        .filter(|_| is_in_pod && config["annotations"]["io.kubernetes.cri.container-type"] != "sandbox")
}

async fn wait_until(limit: Duration, is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + limit;
    while !is_done() && Instant::now() < deadline {
        sleep(Duration::from_millis(100)).await;
    }
}

/// Whatever a drain or the kubelet's own shutdown has left.
async fn stop_all() {
    let mut containers: Vec<_> = entries(TASKS).filter_map(container).collect();
    containers.retain(|pid| kill_process(*pid, Signal::TERM).is_ok());
    log::info!("stopping {} containers", containers.len());
    wait_until(GRACE, || containers.iter().all(|pid| test_kill_process(*pid).is_err())).await;
    for cgroup in ["kubepods", SHIM_CGROUP].map(|name| Path::new(CGROUPS).join(name)) {
        let _ = fs::write(cgroup.join("cgroup.kill"), "1");
        let is_empty =
            || !fs::read_to_string(cgroup.join("cgroup.events")).is_ok_and(|it| it.contains("populated 1"));
        wait_until(Duration::from_secs(5), is_empty).await;
    }
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let places = mounts.lines().rev().filter_map(|line| line.split(' ').nth(1));
    let tops = ["/var/lib/kubelet/", "/run/containerd/", volumes::MOUNTS, machine::OPT];
    for place in places.filter(|place| tops.iter().any(|top| place.starts_with(top))) {
        let _ = unmount(place, UnmountFlags::DETACH);
    }
}

/// Makes ready for pods, and stops them all when told to stop.
pub async fn hold() -> Result<()> {
    let mut told_to_stop = signal(SignalKind::terminate())?;
    shutdown::serve()?;
    machine::prepare().await?;
    told_to_stop.recv().await;
    stop_all().await;
    volumes::detach_loops().await;
    Ok(())
}
