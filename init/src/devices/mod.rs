//! Gives every device its driver, at boot and when it is plugged in.
//!
//! Drivers load side by side, so one that probes slowly holds up only its own devices.

pub mod disk_links;
mod modules;
mod static_nodes;

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result};
pub use modules::modprobe;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, bind, recvfrom, socket_with, sockopt};
use tokio::io::Interest;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::task;

/// RAID controllers can take minutes to probe.
const LOAD_LIMIT: Duration = Duration::from_secs(300);

static CHANGES: LazyLock<watch::Sender<u64>> = LazyLock::new(watch::Sender::default);
static DISK_CHANGES: LazyLock<watch::Sender<()>> = LazyLock::new(watch::Sender::default);
/// How many searches and loads are under way.
static BUSY: LazyLock<watch::Sender<u32>> = LazyLock::new(watch::Sender::default);

struct Busy;

impl Busy {
    fn begin() -> Self {
        BUSY.send_modify(|count| *count += 1);
        Self
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        BUSY.send_modify(|count| *count -= 1);
    }
}

/// Changes whenever a device comes, goes or changes.
pub fn changes() -> watch::Receiver<u64> {
    CHANGES.subscribe()
}

/// Waits until no driver is loading and no device has changed for `quiet`, but no longer than `limit`.
pub async fn settled(quiet: Duration, limit: Duration) {
    let (mut changes, mut busy) = (changes(), BUSY.subscribe());
    let settle = async {
        loop {
            let _ = busy.wait_for(|count| *count == 0).await;
            changes.mark_unchanged();
            if timeout(quiet, changes.changed()).await.is_err() && *busy.borrow() == 0 {
                return;
            }
        }
    };
    let _ = timeout(limit, settle).await;
}

/// A virtio disk is there once its driver is. Other controllers look for disks in the background.
pub fn has_slow_disks() -> bool {
    let in_use = |folder: &str| fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some());
    ["/sys/class/scsi_host", "/sys/class/nvme", "/sys/bus/usb/devices"].into_iter().any(in_use)
}

/// Loads a module and what it needs. One that is loaded or built in is no error.
pub async fn load_module(name: &str) -> Result<()> {
    let wanted = name.to_owned();
    task::blocking(&format!("loading {name}"), LOAD_LIMIT, move || modules::catalog()?.load(&wanted)).await
}

/// The root has more drivers than the initramfs: looks at every device again.
pub fn use_new_root() {
    modules::forget_catalog();
    tokio::task::spawn_blocking(static_nodes::make_all);
    find_drivers(present_devices);
}

/// Loads the drivers of the devices that are there, and of each that comes.
pub async fn run() -> Result<()> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(KOBJECT_UEVENT))?;
    sockopt::set_socket_recv_buffer_size_force(&socket, 16 << 20)?;
    bind(&socket, &SocketAddrNetlink::new(0, 1)).context("cannot listen for devices")?;
    let socket = task::polled(socket)?;
    find_drivers(present_devices);
    DISK_CHANGES.send_replace(());
    let mut buffer = vec![0; 8192];
    loop {
        let receive = |socket: &_| Ok(recvfrom(socket, &mut buffer[..], RecvFlags::empty())?);
        match socket.async_io(Interest::READABLE, receive).await {
            Ok((length, _, sender)) => {
                let sender = sender.and_then(|sender| SocketAddrNetlink::try_from(sender).ok());
                let from_kernel = sender.is_some_and(|sender| sender.pid() == 0);
                if let Some(alias) = added_modalias(&buffer[..length]).filter(|_| from_kernel) {
                    find_drivers(move || BTreeSet::from([alias]));
                }
                if buffer[..length].split(|byte| *byte == 0).any(|field| field == b"SUBSYSTEM=block") {
                    DISK_CHANGES.send_replace(());
                }
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            // Events were lost. Starting again looks at every device.
            Err(error) => return Err(error.into()),
        }
        CHANGES.send_modify(|count| *count += 1);
    }
}

/// A uevent is "ACTION@PATH", then "KEY=VALUE" fields, each ended by a NUL.
fn added_modalias(event: &[u8]) -> Option<String> {
    let mut fields = event.strip_prefix(b"add@")?.split(|byte| *byte == 0).skip(1);
    fields
        .find_map(|field| field.strip_prefix(b"MODALIAS="))
        .map(|alias| String::from_utf8_lossy(alias).into())
}

fn present_devices() -> BTreeSet<String> {
    let entries =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let on_buses = entries("/sys/bus".into()).flat_map(|bus| entries(bus.join("devices")));
    let others = ["/sys/devices/system/cpu", "/sys/class/dmi/id"].map(PathBuf::from);
    let aliases =
        on_buses.chain(others).filter_map(|device| fs::read_to_string(device.join("modalias")).ok());
    aliases.map(|alias| alias.trim().to_owned()).filter(|alias| !alias.is_empty()).collect()
}

fn find_drivers(aliases: impl FnOnce() -> BTreeSet<String> + Send + 'static) {
    let busy = Busy::begin();
    tokio::task::spawn_blocking(move || {
        let _busy = busy;
        let catalog = match modules::catalog() {
            Ok(catalog) => catalog,
            Err(error) => return log::warn!("{error:#}"),
        };
        let needs = aliases().iter().map(|alias| catalog.missing(alias)).collect::<BTreeSet<_>>();
        for files in needs.into_iter().filter(|files| !files.is_empty()) {
            let busy = Busy::begin();
            tokio::task::spawn_blocking(move || {
                let _busy = busy;
                modules::insert_all(&files).iter().for_each(|error| log::warn!("{error:#}"));
            });
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_added_device_asks_for_a_driver() {
        let event =
            |action: &str| format!("{action}@/devices/x\0ACTION={action}\0MODALIAS=virtio:d1\0SEQNUM=1\0");
        assert_eq!(added_modalias(event("add").as_bytes()).as_deref(), Some("virtio:d1"));
        assert_eq!(added_modalias(event("remove").as_bytes()), None);
        assert_eq!(added_modalias(b"add@/devices/x\0ACTION=add\0"), None);
    }
}
