//! Finds the root by its hash, and puts dm-verity in front of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ashlar_disk::{Partition, ROOT_TYPE, Table};
use ashlar_formats::cmdline::{BootArgs, BootMode};
use ashlar_formats::disk::DiskInfo;
use ashlar_formats::status::Slot;
use ashlar_formats::verity::{BLOCK_SIZE, Root};
use futures_util::future::join_all;
use tokio::time::{Instant, timeout};
use uuid::Uuid;

use super::copied_iso;
use super::root_choice::{NoRoot, Seen, choose};
use crate::device_mapper::{self, Target};
use crate::node::Origin;
use crate::storage::mirror;
use crate::{devices, efi, task};

/// How long a disk may take to appear.
const SEARCH_LIMIT: Duration = Duration::from_secs(180);
/// How long one disk may hold the search up.
const READ_LIMIT: Duration = Duration::from_secs(15);

struct Found {
    seen: Seen,
    root: Option<Partition>,
}

/// Gives the booted disk, and a device that begins with the root.
pub async fn find(args: BootArgs) -> Result<(Origin, PathBuf)> {
    let booted_esp = efi::read_text(efi::LOADER, "LoaderDevicePartUUID")?;
    let booted_esp =
        booted_esp.map(|text| Uuid::parse_str(&text)).transpose().context("the boot stub's disk GUID")?;
    let started = Instant::now();
    let mut changes = devices::changes();
    let (mut settled, mut announced) = (false, false);
    let mut unresponsive = BTreeMap::new();
    // Of a mirror's halves, the one to run from.
    let mut leader: Option<String> = None;
    loop {
        changes.mark_unchanged();
        let found = survey(args.root, &mut unresponsive).await?;
        let seen: Vec<_> = found.iter().map(|found| found.seen.clone()).collect();
        let chosen = match &leader {
            Some(name) => {
                let disk = seen.iter().find(|disk| disk.name == *name && disk.root.is_some());
                disk.ok_or_else(|| NoRoot::Behind(name.clone()))
            }
            None => choose(&seen, booted_esp, args.mode),
        };
        let is_installer = args.mode == BootMode::Installer;
        if is_installer
            && matches!(chosen, Err(NoRoot::NotYetSeen | NoRoot::Missing(_)))
            && let Some(opened) = copied_iso::find(args.root).await?
        {
            return Ok(opened);
        }
        let not_yet = match chosen {
            // Until first boot every copy of an image has the same GUIDs, and a slower one may still come.
            Ok(disk) if !disk.has_state && args.mode == BootMode::Disk && !settled => {
                wait_for_slow_disks().await;
                settled = true;
                continue;
            }
            Ok(Seen { mirror: Some(id), name, root, .. })
                if args.mode == BootMode::Disk && leader.is_none() =>
            {
                leader = Some(mirror::choose_disk(*id, name, root.is_some()).await?);
                continue;
            }
            Ok(disk) => {
                let root =
                    found.iter().find(|found| found.seen == *disk).and_then(|found| found.root.as_ref());
                match open(disk, root.context("the root has gone")?, args.mode)? {
                    Some(opened) => return Ok(opened),
                    None => format!("the kernel does not show the partitions of {}", disk.name),
                }
            }
            // The kernel may not yet show the partition that has the files.
            Err(error @ (NoRoot::NotYetSeen | NoRoot::Missing(_))) if is_installer => {
                format!("{error}; {}", copied_iso::ADVICE)
            }
            Err(NoRoot::NotYetSeen) => NoRoot::NotYetSeen.to_string(),
            Err(error) => return Err(error.into()),
        };
        if started.elapsed() > SEARCH_LIMIT {
            bail!(not_yet);
        }
        if started.elapsed() > Duration::from_secs(10) && !std::mem::replace(&mut announced, true) {
            log::info!("waiting up to {SEARCH_LIMIT:?} for the disk with root {}", args.root.hash);
            if is_installer {
                log::warn!("{}", copied_iso::ADVICE);
            }
        }
        // A CD that spins up makes no event.
        let _ = timeout(Duration::from_secs(1), changes.changed()).await;
    }
}

async fn wait_for_slow_disks() {
    devices::settled(Duration::ZERO, SEARCH_LIMIT).await;
    if devices::has_slow_disks() {
        devices::settled(Duration::from_secs(3), Duration::from_secs(60)).await;
    }
}

/// Reads all disks side by side. One that does not answer is left alone for a while.
async fn survey(root: Root, unresponsive: &mut BTreeMap<String, Instant>) -> Result<Vec<Found>> {
    let mut disks =
        task::blocking("listing disks", SEARCH_LIMIT, || Ok(ashlar_disk::list(Path::new("/sys")))).await?;
    disks.retain(|disk| unresponsive.get(&disk.name).is_none_or(|since| since.elapsed() > 2 * READ_LIMIT));
    let read = |disk: DiskInfo| async move {
        (disk.name.clone(), task::blocking("reading it", READ_LIMIT, move || Ok(examine(&disk, root))).await)
    };
    let mut found = Vec::new();
    for (name, result) in join_all(disks.into_iter().map(read)).await {
        match result {
            Ok(disk) => found.extend(disk),
            Err(error) => {
                log::warn!("disk {name}: {error:#}");
                unresponsive.insert(name, Instant::now());
            }
        }
    }
    Ok(found)
}

fn examine(disk: &DiskInfo, root: Root) -> Option<Found> {
    let mut device = File::open(Path::new("/dev").join(&disk.name)).ok()?;
    // On a CD the table is the one that serves when the ISO is written to a stick.
    let table = Table::read(&mut device, if disk.optical { 512 } else { disk.sector_size }).ok()?;
    let holds_root = |partition: &&Partition| {
        let mut block = [0; 4096];
        partition.kind == ROOT_TYPE
            && partition.size >= root.size()
            && device
                .read_exact_at(&mut block, partition.start.saturating_add(root.top_block_offset()))
                .is_ok()
            && root.has_top_block(&block)
    };
    let root = table.partitions.iter().find(holds_root).cloned();
    let seen = Seen {
        name: disk.name.clone(),
        optical: disk.optical,
        partition_guids: table.partitions.iter().map(|partition| partition.guid).collect(),
        root: root.as_ref().map(|partition| partition.number),
        has_state: table.state().is_some(),
        mirror: table.state().and_then(Partition::mirror),
    };
    Some(Found { seen, root })
}

/// None while the kernel has not yet made the partition's device.
fn open(disk: &Seen, root: &Partition, mode: BootMode) -> Result<Option<(Origin, PathBuf)>> {
    let device = if disk.optical {
        let parameters = format!("/dev/{} {}", disk.name, root.start / 512);
        let size = root.size - root.size % BLOCK_SIZE;
        device_mapper::create(
            "medium",
            &Target { kind: "linear", size, parameters: &parameters, read_only: true },
        )?
    } else {
        ashlar_disk::partition_device(&disk.name, root.number)
    };
    let disk = disk.name.clone();
    let origin = match mode {
        BootMode::Disk => Origin::Disk { disk, slot: if root.number == 3 { Slot::B } else { Slot::A } },
        _ => Origin::Medium { disk },
    };
    Ok(device.exists().then_some((origin, device)))
}

/// Gives a device on which a block that does not match the hash cannot be read.
pub fn verified(device: &Path, root: Root) -> Result<PathBuf> {
    with_verity(device, root, device_mapper::create)
}

/// Has the running root read from another device with the same contents. Blocks.
pub fn move_root(device: &Path, root: Root) -> Result<()> {
    with_verity(device, root, device_mapper::replace)
}

fn with_verity<T>(device: &Path, root: Root, load: fn(&str, &Target) -> Result<T>) -> Result<T> {
    let (device, blocks, hash) = (device.display(), root.data_size / BLOCK_SIZE, root.hash);
    let tree = root.top_block_offset() / BLOCK_SIZE;
    let parameters = format!("1 {device} {device} {BLOCK_SIZE} {BLOCK_SIZE} {blocks} {tree} sha256 {hash} -");
    load("root", &Target { kind: "verity", size: root.data_size, parameters: &parameters, read_only: true })
}
