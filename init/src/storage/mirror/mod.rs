//! Mirrors: a volume on two disks, as the kernel's RAID 1 beneath LUKS.
//!
//! The system's mirror has the state volume. Each of its disks has its own ESP and root slots, which init keeps alike. A
//! node without a mirror runs none of this.
//!
//! Only a half that has no write of its own is ever overwritten unasked.

mod array;
mod boot_files;
mod booted;
mod half;
mod keeper;
mod last_run;
mod report;
mod requests;
mod root;
mod running;

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow};
use ashlar_disk::{ESP_NUMBER, mirror_id, partition_device};
use ashlar_formats::control::Power;
use ashlar_formats::disk::DiskInfo;
use ashlar_formats::storage::{DataDisk, MirrorStatus};
use uuid::Uuid;

pub use self::booted::{Restart, choose_disk};
use self::half::Half;
pub(super) use self::requests::handle;
pub use self::running::Mirror;
use super::DISK_LIMIT;
use crate::node::{Node, Origin};
use crate::{devices, task};

/// For whatever may copy a root.
const COPY_LIMIT: Duration = Duration::from_secs(1800);

/// Set if the system disk is a mirror's half.
static SYSTEM_ID: OnceLock<Uuid> = OnceLock::new();
/// That mirror, or why it does not run in this boot.
static SYSTEM: OnceLock<Result<Arc<Mirror>, String>> = OnceLock::new();

/// The owner must choose, or another disk must come.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Stopped(String);

/// Runs the system's mirror, if there is one. Awaited before anything writes to an ESP.
pub async fn start(node: &Arc<Node>) {
    let (Some(id), Origin::Disk { disk, .. }) = (SYSTEM_ID.get(), &node.origin) else { return };
    let open = async {
        let mut current = current(node, None, &half::of_mirror(*id).await).await?;
        let Some(booted) = current.iter().position(|half| half.disk.has_path(disk) && half.is_complete())
        else {
            node.shut_down(Power::Reboot);
            return Err(anyhow!("a disk with newer data has only just appeared"));
        };
        // Its ESP has the loader's count of tries.
        current.swap(0, booted);
        assemble(node, current, false).await.map(keep)
    };
    let opened = open.await.map_err(|error| format!("{error:#}"));
    if let Err(cause) = &opened {
        let shown = node.status.borrow().storage.mirror.clone().unwrap_or_default();
        node.update(|status| {
            status.storage.mirror = Some(MirrorStatus { cause: Some(cause.clone()), ..shown })
        });
    }
    let _ = SYSTEM.set(opened);
}

/// None if the system disk is not mirrored, and an error if its mirror does not run.
pub fn system() -> Result<Option<Arc<Mirror>>> {
    SYSTEM.get().cloned().transpose().map_err(anyhow::Error::msg)
}

/// The halves to run from. If there are none, the status says why.
async fn current(node: &Node, volume: Option<&str>, halves: &[Half]) -> Result<Vec<Half>> {
    half::current(halves).await.map_err(|obstacle| {
        let mirror = report::of_stopped(halves, &obstacle);
        let cause = mirror.cause.clone().unwrap_or_default();
        // The volume's own failure shows the cause.
        node.update(|status| match volume {
            Some(name) => drop(status.storage.disk_mirrors.insert(name.into(), mirror)),
            None => status.storage.mirror = Some(mirror),
        });
        Stopped(cause).into()
    })
}

async fn assemble(node: &Arc<Node>, halves: Vec<Half>, is_in_use: bool) -> Result<Arc<Mirror>> {
    devices::load_module("raid1").await?;
    let node = node.clone();
    let assemble = move || Mirror::assemble(node, halves, is_in_use).map(Arc::new);
    task::blocking("starting a mirror", DISK_LIMIT, assemble).await
}

/// Has it looked after from now on.
fn keep(mirror: Arc<Mirror>) -> Arc<Mirror> {
    let kept = mirror.clone();
    task::supervise("mirror", move || keeper::run(kept.clone()));
    mirror
}

pub(super) async fn is_half(disk: &DiskInfo) -> Result<bool> {
    let disk = disk.clone();
    task::blocking("reading a disk", DISK_LIMIT, move || Ok(Half::read(&disk)?.is_some())).await
}

/// Runs the mirror of a data disk, if it has one. `last` is the GUID that its volume had. Whichever disk the entry's rule
/// matches, a mirror that it has used stays its own.
pub(super) async fn open_data(
    node: &Arc<Node>,
    wanted: &DataDisk,
    last: Option<Uuid>,
) -> Result<Option<Arc<Mirror>>> {
    let mut halves = half::all().await;
    halves.retain(|half| half.table.data_volume().is_some_and(|volume| volume.name == wanted.name));
    let used = halves.iter().find(|half| Some(half.id()) == last.map(mirror_id));
    let matching: Vec<_> = halves.iter().filter(|half| wanted.selector.matches(&half.disk)).collect();
    let Some(id) = used.or(matching.first().copied()).map(Half::id) else { return Ok(None) };
    if used.is_none() && matching.iter().any(|half| half.id() != id) {
        return Err(Stopped("two mirrors have this name; match one disk by its serial or wwn".into()).into());
    }
    // One that cannot run is tried again when a disk appears, and must not hold the other data disks up.
    let halves = current(node, Some(&wanted.name), &half::gather(id, Duration::ZERO).await).await?;
    assemble(node, halves, false).await.map(keep).map(Some)
}

/// Takes the mirror of a data disk that is no longer used out of the status.
pub(super) fn forget(node: &Node, name: &str) {
    report::show(node, Some(name), None);
}

/// For a data disk that has gone: if it was a mirror, both halves have.
pub(super) fn lost(node: &Node, name: &str) {
    if node.status.borrow().storage.disk_mirrors.contains_key(name) {
        let cause = Some("it has no working disk".into());
        report::show(node, Some(name), Some(MirrorStatus { cause, ..MirrorStatus::default() }));
    }
}

/// The system disk whose ESP and slots are read: the one that this boot began on, until that fails.
pub fn leading_disk(booted: &str) -> String {
    system().ok().flatten().map_or(booted.into(), |mirror| mirror.leader().disk.name)
}

/// Does the same to the ESP of each system disk. Blocks.
pub fn write_esps<T>(booted: &str, write: impl Fn(&Path) -> Result<T>) -> Result<T> {
    match system() {
        Ok(Some(mirror)) => mirror.write_each(|half| write(&half.esp())),
        _ => write(&partition_device(booted, ESP_NUMBER)),
    }
}

/// Changes the boot files of the leading disk, whose name `change` is given, and then makes the other's the same. Blocks.
pub fn change_boot_files<T>(booted: &str, change: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    match system() {
        Ok(Some(mirror)) => mirror.write_boot_files(|half| change(&half.disk.name)),
        _ => change(booted),
    }
}
