//! Looks at the machine's disks and at their mount points. It only reads.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, ensure};
use ashlar_disk::Table;
use ashlar_formats::disk::{Contents, DiskInfo};
use ashlar_formats::storage::{DataDisk, DiskReport, HalfState, MirrorStatus, VolumeState};
use futures_util::future::join_all;

use super::choose::Candidate;
use super::{PROBE_LIMIT, moving};
use crate::node::{Node, Origin};
use crate::storage::mirror;
use crate::task;

pub async fn list() -> Result<Vec<DiskInfo>> {
    task::blocking("listing the disks", PROBE_LIMIT, || Ok(ashlar_disk::list(Path::new("/sys")))).await
}

pub async fn probe(disk: DiskInfo) -> Candidate {
    let (device, sector_size, has_medium) = (disk.device(), disk.sector_size, disk.size > 0);
    let read = task::blocking("reading a disk", PROBE_LIMIT, move || {
        ensure!(has_medium, "no medium");
        let mut device = File::open(device)?;
        let contents = ashlar_disk::probe(&mut device, sector_size)?;
        let table = Table::read(&mut device, sector_size).ok().filter(|_| contents == Contents::AshlarData);
        Ok((
            Some(contents),
            table.and_then(|table| table.data_volume().map(|part| (part.name.clone(), part.guid))),
        ))
    });
    let (contents, volume) = read.await.unwrap_or_default();
    Candidate { disk, contents, volume }
}

pub fn system_disk(node: &Node) -> Option<String> {
    match &node.origin {
        Origin::Disk { disk, .. } | Origin::Medium { disk } => Some(mirror::leading_disk(disk)),
        Origin::Network(_) => None,
    }
}

/// Every disk of the machine, with what it holds.
pub async fn survey(node: &Node) -> Result<Vec<DiskReport>> {
    let probed = join_all(list().await?.into_iter().map(probe)).await;
    let status = node.status.borrow();
    let report = |Candidate { disk, contents, .. }| {
        let is_this = |name: Option<&str>| name.is_some_and(|name| disk.has_path(name));
        let data = status.storage.disks.iter().find(|(_, data)| is_this(data.device.as_deref()));
        let system = is_this(system_disk(node).as_deref()).then(|| "system".into());
        let has_it = |mirror: &MirrorStatus| {
            mirror.disks.iter().any(|half| half.state != HalfState::Missing && is_this(Some(&half.name)))
        };
        let half = status.storage.mirrors().find(|(_, mirror)| has_it(mirror));
        let half = half.map(|(name, _)| name.unwrap_or("system").to_owned());
        DiskReport { used_as: half.or(system).or(data.map(|(name, _)| name.clone())), disk, contents }
    };
    Ok(probed.into_iter().map(report).collect())
}

pub async fn has_files(folder: &Path) -> Result<bool> {
    let folder = folder.to_owned();
    task::blocking("looking into a mount point", PROBE_LIMIT, move || Ok(moving::has_files(&folder)?)).await
}

/// The names of those of `disks` that would hide files if they were mounted now.
pub async fn covering(node: &Node, disks: &[DataDisk]) -> Result<Vec<String>> {
    let mounted: Vec<_> = (node.status.borrow().storage.disks.values())
        .filter(|disk| disk.state == VolumeState::Mounted)
        .map(|disk| disk.mount.clone())
        .collect();
    let mut names = Vec::new();
    for disk in disks {
        let folder = disk.mount_point();
        // What is seen there now is on a disk that would go first.
        if !mounted.iter().any(|other| folder.starts_with(other)) && has_files(&folder).await? {
            names.push(disk.name.clone());
        }
    }
    Ok(names)
}
